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
	// ackWait is how soon the deliveries of a receiver that has died go to another.
	ackWait        = 6 * time.Second
	pullTime       = 500 * time.Millisecond
	heartbeatEvery = time.Second
	// pullSize bounds the bytes of one pull. It is half of what a server buffers for one client
	// before it closes the connection.
	pullSize = 32 << 20
)

// receiver implements broker.Receiver. It sends acknowledgements and heartbeats without waiting for
// a reply, since losing one only causes a redelivery.
type receiver struct {
	*queue
	stop       context.CancelFunc
	heartbeats sync.WaitGroup
	// largest is the expected size of the largest message, by which a pull is kept within pullSize.
	// It falls by up to half with each pull that has only smaller messages.
	largest int

	mu sync.Mutex
	// inFlight holds the unacknowledged deliveries. The value is true if a heartbeat has already
	// seen the delivery.
	inFlight map[*delivery]bool
}

func (q *queue) NewReceiver() (broker.Receiver, error) {
	r := &receiver{queue: q, largest: broker.MaxSize, inFlight: map[*delivery]bool{}}
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.heartbeats.Go(func() {
		for sleep.For(ctx, heartbeatEvery) == nil {
			r.heartbeat()
		}
	})
	return r, nil
}

func (r *receiver) OwnsPartitions() bool { return false }

// heartbeat tells the server that deliveries older than one heartbeat are still in progress. It
// holds the lock throughout, since a heartbeat sent after a Retry would replace that retry's delay.
func (r *receiver) heartbeat() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for d, isOld := range r.inFlight {
		r.inFlight[d] = true
		if isOld {
			_ = d.InProgress()
		}
	}
}

// Receive implements broker.Receiver. It ignores the context and lets the pull run out, since
// messages on their way to an abandoned pull would not be redelivered until ackWait has passed.
func (r *receiver) Receive(_ context.Context, most int, take func(broker.Delivery)) error {
	limit := min(most, pullSize/(r.largest+1))
	consumer := *r.consumer.Load()
	batch, err := consumer.Fetch(limit, jetstream.FetchMaxWait(pullTime))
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
		r.inFlight[d] = false
		r.mu.Unlock()
		take(d)
	}
	return batch.Error()
}

func (r *receiver) Close() {
	r.stop()
	r.heartbeats.Wait()
}

// delivery implements broker.Delivery.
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

// forget stops the heartbeats for the delivery.
func (d *delivery) forget() {
	d.receiver.mu.Lock()
	defer d.receiver.mu.Unlock()
	delete(d.receiver.inFlight, d)
}
