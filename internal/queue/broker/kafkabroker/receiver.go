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
	// maxTakenBytes bounds the records that wait in memory for a retry, since Kafka cannot take one back.
	maxTakenBytes = 64 << 20
)

// receiver is a member of the group. It commits, for each partition, the offset of the oldest record that is not settled.
type receiver struct {
	*queue
	client *kgo.Client
	// identity is that of the topics that it began with. Its client never follows one that is made anew.
	identity string
	// stop ends the commits, and abandon whatever the client is doing.
	stop, abandon context.CancelFunc
	committing    sync.WaitGroup
	// commitOrder keeps an older commit from landing after a newer one.
	commitOrder sync.Mutex

	mu     sync.Mutex
	owned  map[int32]*partition
	due    []*delivery
	failed error
}

type partition struct {
	open      map[int64]*delivery
	openBytes int
	next      int64
	// inherited has what earlier owners have settled above the floor.
	inherited []run
	// epoch is that of the newest leader whose records any owner has read. With it, Kafka can tell that a log has lost its tail.
	epoch int32
	// committed is the last that Kafka took, and trimmed the floor below which records are deleted.
	committed progress
	trimmed   int64
}

func (q *queue) NewReceiver() (_ broker.Receiver, err error) {
	r := &receiver{queue: q, identity: q.link.Load().identity, owned: map[int32]*partition{}}
	var life context.Context
	life, r.abandon = context.WithCancel(context.Background())
	r.client, err = q.newClient(
		kgo.WithContext(
			life,
		),
		kgo.ConsumerGroup(q.group()),
		kgo.ConsumeTopics(q.line()),
		kgo.ConsumeResetOffset(kgo.NewOffset().AtStart()),
		kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(),
		kgo.SessionTimeout(10*time.Second),
		kgo.HeartbeatInterval(time.Second),
		kgo.RebalanceTimeout(15*time.Second),
		kgo.OnPartitionsAssigned(r.inherit),
		kgo.OnPartitionsRevoked(func(ctx context.Context, client *kgo.Client, gone map[string][]int32) {
			r.commit(ctx, client)
			r.lose(gone[q.line()])
		}),
		kgo.OnPartitionsLost(
			func(_ context.Context, _ *kgo.Client, gone map[string][]int32) { r.lose(gone[q.line()]) },
		),
	)
	if err != nil {
		r.abandon()
		return nil, err
	}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.committing.Go(func() { r.keepCommitting(ctx) })
	return r, nil
}

func (r *receiver) inherit(ctx context.Context, client *kgo.Client, assigned map[string][]int32) {
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	commits, _ := kadm.NewClient(client).FetchOffsets(ctx, r.group()) // without them, more is delivered again
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, number := range assigned[r.line()] {
		if commit, ok := commits[r.line()][number]; ok {
			p := r.partition(number)
			_, p.inherited = progress{commit.At, commit.Metadata}.read()
			p.epoch = commit.LeaderEpoch
		}
	}
}

func (r *receiver) partition(number int32) *partition {
	if r.owned[number] == nil {
		r.owned[number] = &partition{open: map[int64]*delivery{}, epoch: -1}
	}
	return r.owned[number]
}

func (r *receiver) lose(partitions []int32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, number := range partitions {
		if p := r.owned[number]; p != nil {
			p.forgetFrom(0)
			delete(r.owned, number)
		}
	}
}

func (p *partition) forgetFrom(offset int64) {
	for at, d := range p.open {
		if at >= offset {
			d.isLost = true
			if d.timer != nil {
				d.timer.Stop()
			}
			p.openBytes -= len(d.data)
			delete(p.open, at)
		}
	}
}

// reach reports whether the record is still to be settled. After a log has lost its tail, a new record may have a settled one's offset.
func (p *partition) reach(record *kgo.Record) (isOpen bool) {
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

func (r *receiver) isStale() bool { return r.link.Load().identity != r.identity }

func (r *receiver) HoldsAShare() bool { return true }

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
		_ = sleep.For(ctx, pollTime) // the caller sees its own context end
	}
	for _, d := range deliveries {
		take(d)
	}
	return err
}

func (r *receiver) takeDue(most int) (due []*delivery, hasRoom bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	count := 0
	size := 0
	for _, p := range r.owned {
		count = count + len(p.open)
		size = size + p.openBytes
	}
	most = min(most, len(r.due))
	due, r.due, err, r.failed = r.due[:most:most], r.due[most:], r.failed, nil
	return due, count < broker.MaxTaken && size < maxTakenBytes, err
}

func (r *receiver) poll(ctx context.Context, most int) (deliveries []*delivery, err error) {
	ctx, cancel := context.WithTimeout(ctx, pollTime)
	defer cancel()
	fetches := r.client.PollRecords(ctx, most)
	defer r.client.AllowRebalance()
	fetches.EachError(func(_ string, _ int32, failure error) {
		if !errors.Is(failure, ctx.Err()) {
			err = r.link.Load().note(failure)
		}
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	for record := range fetches.RecordsAll() {
		p := r.partition(record.Partition)
		if !p.reach(record) {
			continue
		}
		// A copy does not keep the whole fetch in memory.
		d := &delivery{
			receiver:  r,
			partition: p,
			at:        broker.Position{Partition: record.Partition, Offset: record.Offset},
			data:      bytes.Clone(record.Value),
		}
		p.open[record.Offset] = d
		p.openBytes = p.openBytes + len(d.data)
		deliveries = append(deliveries, d)
	}
	return deliveries, err
}

// Close commits as it leaves the group, unless Kafka does not answer.
func (r *receiver) Close() {
	r.stop()
	r.committing.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), commitTimeout)
	defer cancel()
	r.commit(ctx, r.client)
	_ = r.client.LeaveGroupContext(ctx) // it is dropped from the group in any case
	r.abandon()
	r.client.Close()
}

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
		delete(d.partition.open, d.at.Offset)
		d.partition.openBytes -= len(d.data)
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
