package kafkabroker

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

const (
	pollTime = 100 * time.Millisecond
	// maxInFlightBytes bounds the size of a receiver's unacknowledged records. Records that wait
	// for a retry stay in memory, since they cannot be handed back to Kafka.
	maxInFlightBytes = 64 << 20
)

// receiver implements broker.Receiver as a member of the queue's consumer group. For each partition
// that it owns, it commits the offset of the oldest unacknowledged record.
type receiver struct {
	*queue
	client *kgo.Client
	// identity identifies the topics that the receiver started with. Its client never follows a
	// topic that has been recreated.
	identity string
	// stop ends the loop that commits.
	stop context.CancelFunc
	// abandon cancels whatever the client is doing.
	abandon    context.CancelFunc
	committing sync.WaitGroup
	// commitOrder is held during a commit, so that an older commit cannot arrive after a newer one.
	commitOrder sync.Mutex

	mu    sync.Mutex
	owned map[int32]*partition
	// due lists the deliveries whose retry delay has passed.
	due []*delivery
	// failed is an error from the background, which the next Receive returns.
	failed error
}

// partition is the state of a partition that a receiver owns. The receiver's mutex guards it.
type partition struct {
	// inFlight holds the unacknowledged deliveries, by offset.
	inFlight      map[int64]*delivery
	inFlightBytes int
	// next is the offset after the last record that was read.
	next int64
	// inherited lists the offsets beyond the committed one that the partition's earlier owners have
	// acknowledged.
	inherited []offsetRange
	// epoch is the newest leader epoch among the records that any owner has read. It is committed
	// so that Kafka can detect a log that has lost its tail.
	epoch int32
	// committed is the last commit that Kafka accepted.
	committed progress
	// trimmed is the offset below which the records have been deleted.
	trimmed int64
}

func (q *queue) NewReceiver() (_ broker.Receiver, err error) {
	r := &receiver{queue: q, identity: q.conn.Load().identity, owned: map[int32]*partition{}}
	var life context.Context
	life, r.abandon = context.WithCancel(context.Background())
	r.client, err = q.newClient(
		kgo.WithContext(life),
		kgo.ConsumerGroup(q.group()),
		kgo.ConsumeTopics(q.jobsTopic()),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(),
		kgo.SessionTimeout(10*time.Second),
		kgo.HeartbeatInterval(time.Second),
		kgo.RebalanceTimeout(15*time.Second),
		kgo.OnPartitionsAssigned(r.inherit),
		kgo.OnPartitionsRevoked(func(ctx context.Context, client *kgo.Client, gone map[string][]int32) {
			r.commit(ctx, client)
			r.dropPartitions(gone[q.jobsTopic()])
		}),
		kgo.OnPartitionsLost(func(_ context.Context, _ *kgo.Client, gone map[string][]int32) {
			r.dropPartitions(gone[q.jobsTopic()])
		}),
	)
	if err != nil {
		r.abandon()
		return nil, err
	}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.committing.Go(func() { r.commitLoop(ctx) })
	return r, nil
}

// inherit reads what earlier owners have committed for the newly assigned partitions.
func (r *receiver) inherit(ctx context.Context, client *kgo.Client, assigned map[string][]int32) {
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	// If the commits cannot be read, the only harm is that more records are delivered again.
	commits, _ := kadm.NewClient(client).FetchOffsets(ctx, r.group())
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, number := range assigned[r.jobsTopic()] {
		if commit, ok := commits[r.jobsTopic()][number]; ok {
			p := r.partition(number)
			_, p.inherited = progress{commit.At, commit.Metadata}.decode()
			p.epoch = commit.LeaderEpoch
		}
	}
}

// partition returns a partition's state, which it creates if necessary. The caller must hold r.mu.
func (r *receiver) partition(number int32) *partition {
	if r.owned[number] == nil {
		r.owned[number] = &partition{inFlight: map[int64]*delivery{}, epoch: -1}
	}
	return r.owned[number]
}

// dropPartitions forgets partitions that the receiver no longer owns, and marks their deliveries as
// lost.
func (r *receiver) dropPartitions(partitions []int32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, number := range partitions {
		if p := r.owned[number]; p != nil {
			p.forgetFrom(0)
			delete(r.owned, number)
		}
	}
}

// forgetFrom marks the deliveries at or above the offset as lost, and cancels their retries.
func (p *partition) forgetFrom(offset int64) {
	for at, d := range p.inFlight {
		if at >= offset {
			d.isLost = true
			if d.timer != nil {
				d.timer.Stop()
			}
			p.inFlightBytes -= len(d.data)
			delete(p.inFlight, at)
		}
	}
}

// advanceTo notes that a record has been read, and reports whether it must be delivered. It
// discards earlier owners' acknowledgements under a new leader, because after a log has lost its
// tail, a new record may have the offset of an acknowledged one.
func (p *partition) advanceTo(record *kgo.Record) (mustDeliver bool) {
	if record.Offset < p.next {
		p.forgetFrom(record.Offset)
	}
	if record.LeaderEpoch > p.epoch {
		p.inherited = nil
		p.epoch = record.LeaderEpoch
	}
	p.next = record.Offset + 1
	return !isIn(p.inherited, record.Offset)
}

// isStale reports whether the queue's topics have been recreated since the receiver started.
func (r *receiver) isStale() bool { return r.conn.Load().identity != r.identity }

func (r *receiver) OwnsPartitions() bool { return true }

func (r *receiver) Receive(ctx context.Context, most int, take func(broker.Delivery)) error {
	if r.isStale() {
		return broker.ErrStaleReceiver
	}
	deliveries, hasRoom, err := r.takeDue(most)
	switch {
	case len(deliveries) > 0 || err != nil:
	case hasRoom:
		deliveries, err = r.poll(ctx, most)
	default:
		_ = sleep.For(ctx, pollTime) // the caller checks its own context
	}
	for _, d := range deliveries {
		take(d)
	}
	return err
}

// takeDue removes and returns up to most deliveries that are due for a retry, and any error from
// the background. hasRoom reports whether the receiver may fetch more records.
func (r *receiver) takeDue(most int) (due []*delivery, hasRoom bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	count := 0
	size := 0
	for _, p := range r.owned {
		count += len(p.inFlight)
		size += p.inFlightBytes
	}
	most = min(most, len(r.due))
	due = r.due[:most:most]
	r.due = r.due[most:]
	err = r.failed
	r.failed = nil
	return due, count < broker.MaxInFlight && size < maxInFlightBytes, err
}

// poll waits up to pollTime for new records, and returns up to most of them as deliveries.
func (r *receiver) poll(ctx context.Context, most int) (deliveries []*delivery, err error) {
	ctx, cancel := context.WithTimeout(ctx, pollTime)
	defer cancel()
	fetches := r.client.PollRecords(ctx, most)
	defer r.client.AllowRebalance()
	fetches.EachError(func(_ string, _ int32, failure error) {
		if !errors.Is(failure, ctx.Err()) {
			err = r.conn.Load().checkError(failure)
		}
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	for record := range fetches.RecordsAll() {
		p := r.partition(record.Partition)
		if !p.advanceTo(record) {
			continue
		}
		// The value is copied, so that it does not keep the whole fetch in memory.
		d := &delivery{
			receiver:  r,
			partition: p,
			at:        broker.Position{Partition: record.Partition, Offset: record.Offset},
			data:      bytes.Clone(record.Value),
		}
		p.inFlight[record.Offset] = d
		p.inFlightBytes += len(d.data)
		deliveries = append(deliveries, d)
	}
	return deliveries, err
}

// Close commits the receiver's progress and leaves the group. It gives up on both if Kafka does not
// respond in time.
func (r *receiver) Close() {
	r.stop()
	r.committing.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), commitTimeout)
	defer cancel()
	r.commit(ctx, r.client)
	_ = r.client.LeaveGroupContext(ctx) // otherwise Kafka drops the member when its session expires
	r.abandon()
	r.client.Close()
}

// delivery implements broker.Delivery. The receiver's mutex guards timer and isLost.
type delivery struct {
	receiver  *receiver
	partition *partition
	at        broker.Position
	data      []byte
	timer     *time.Timer
	isLost    bool
}

func (d *delivery) Data() []byte { return d.data }

func (d *delivery) Position() broker.Position { return d.at }

func (d *delivery) MayBeRepeat() bool { return true }

func (d *delivery) IsLost() bool {
	d.receiver.mu.Lock()
	defer d.receiver.mu.Unlock()
	return d.isLost
}

func (d *delivery) Ack() {
	d.receiver.mu.Lock()
	defer d.receiver.mu.Unlock()
	if !d.isLost {
		delete(d.partition.inFlight, d.at.Offset)
		d.partition.inFlightBytes -= len(d.data)
	}
}

func (d *delivery) Retry(after time.Duration) {
	r := d.receiver
	r.mu.Lock()
	defer r.mu.Unlock()
	if !d.isLost {
		d.timer = time.AfterFunc(after, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.due = append(r.due, d)
		})
	}
}
