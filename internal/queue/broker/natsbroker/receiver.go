package natsbroker

import (
	"context"
	"sync"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

const (
	// ackWait is how soon a dead receiver's deliveries go to another.
	ackWait   = 6 * time.Second
	pullTime  = 500 * time.Millisecond
	beatEvery = time.Second
	// pullSize is half of what a server lets wait for one client, before it closes the connection.
	pullSize = 32 << 20
)

// receiver sends all without waiting for an answer, since what is lost is delivered again.
type receiver struct {
	*queue
	stop    context.CancelFunc
	beating sync.WaitGroup
	// largest is the size to expect of a message. It falls by half with each pull that has smaller ones.
	largest int

	mu sync.Mutex
	// open says of each delivery whether it has seen a beat.
	open map[*delivery]bool
}

func (q *queue) NewReceiver() (broker.Receiver, error) {
	r := &receiver{queue: q, largest: broker.MaxSize, open: map[*delivery]bool{}}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.beating.Go(func() {
		for sleep.For(ctx, beatEvery) == nil {
			r.beat()
		}
	})
	return r, nil
}

func (r *receiver) HoldsAShare() bool { return false }

// beat holds the lock, since a beat that followed a Retry would replace its delay.
func (r *receiver) beat() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for d, isOld := range r.open {
		r.open[d] = true
		if isOld {
			_ = d.InProgress()
		}
	}
}

// Receive lets a pull run out, since what is on its way to an abandoned one would wait for ackWait.
func (r *receiver) Receive(_ context.Context, most int, take func(broker.Delivery)) error {
	batch, err := (*r.consumer.Load()).Fetch(min(most, pullSize/(r.largest+1)), jetstream.FetchMaxWait(pullTime))
	if err != nil {
		return err
	}
	halved := r.largest / 2
	for message := range batch.Messages() {
		halved = max(halved, len(message.Data()))
		r.largest = halved
		about, err := message.Metadata()
		if err != nil {
			return err
		}
		d := &delivery{message, r, int64(about.Sequence.Stream), about.NumDelivered > 1}
		r.mu.Lock()
		r.open[d] = false
		r.mu.Unlock()
		take(d)
	}
	return batch.Error()
}

func (r *receiver) Close() {
	r.stop()
	r.beating.Wait()
}

type delivery struct {
	jetstream.Msg
	receiver *receiver
	sequence int64
	isRepeat bool
}

func (d *delivery) Position() broker.Position { return broker.Position{Offset: d.sequence} }

func (d *delivery) MayBeRepeat() bool { return d.isRepeat }

func (d *delivery) IsLost() bool { return false }

func (d *delivery) Ack() {
	d.forget()
	_ = d.Msg.Ack()
}

func (d *delivery) Retry(after time.Duration) {
	d.forget()
	_ = d.NakWithDelay(after)
}

func (d *delivery) forget() {
	d.receiver.mu.Lock()
	defer d.receiver.mu.Unlock()
	delete(d.receiver.open, d)
}
