package queue_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
	"github.com/weirhq/weir/queue/jetstream"
	"github.com/weirhq/weir/queue/kafka"
	"github.com/weirhq/weir/queue/redispace"
)

func openExample() (q *queue.Queue, end func()) {
	dir, _ := os.MkdirTemp("", "queue")
	engine, _ := embedded.Open(embedded.Options{Dir: dir})
	q, _ = queue.Open(queue.Options{Engine: engine, Name: "orders"})
	return q, func() { q.Close(); engine.Close(); _ = os.RemoveAll(dir) }
}

func Example() {
	dir, _ := os.MkdirTemp("", "queue")
	defer os.RemoveAll(dir)
	engine, _ := embedded.Open(embedded.Options{Dir: dir})
	defer engine.Close()
	orders, _ := queue.Open(queue.Options{Engine: engine, Name: "orders"})
	defer orders.Close()

	ctx, stop := context.WithCancel(context.Background())
	id, _ := orders.EnqueueOnce(ctx, "alice", "click-1", []byte("tea"))
	again, _ := orders.EnqueueOnce(ctx, "alice", "click-1", []byte("tea"))
	_, err := orders.EnqueueOnce(ctx, "alice", "click-1", []byte("coffee"))
	fmt.Println(id == again, errors.Is(err, queue.ErrKeyReused))

	_ = orders.Work(ctx, queue.WorkOptions{Rate: "2000/s"}, func(_ context.Context, job queue.Job) queue.Result {
		stop()
		return queue.Result{Answer: append([]byte("one "), job.Body...)}
	})
	status, _ := orders.Status(context.Background(), id)
	fmt.Println(status.State, string(status.Answer))
	// Output:
	// true true
	// done one tea
}

func ExampleQueue_WorkBatches() {
	views, end := openExample()
	defer end()
	ctx, stop := context.WithCancel(context.Background())
	for _, page := range []string{"a", "b", "a"} {
		_, _ = views.Enqueue(ctx, []byte(page))
	}
	_ = views.WorkBatches(ctx, queue.WorkOptions{}, queue.Batching{Size: 3, Wait: time.Minute}, func(_ context.Context, batch []queue.Job) []queue.Result {
		sums := map[string]int{}
		for _, job := range batch {
			sums[string(job.Body)]++
		}
		fmt.Println(sums)
		stop()
		return nil
	})
	// Output: map[a:2 b:1]
}

func ExampleQueue_Redrive() {
	orders, end := openExample()
	defer end()
	ctx := context.Background()
	_, _ = orders.Enqueue(ctx, []byte("tea"))
	working, stop := context.WithCancel(ctx)
	_ = orders.Work(working, queue.WorkOptions{}, func(context.Context, queue.Job) queue.Result {
		stop()
		return queue.Result{Err: errors.New("no such item"), Permanent: true}
	})

	_ = orders.Pause(ctx)
	for job, err := range orders.Dead(ctx) {
		if err != nil {
			break
		}
		fmt.Println(string(job.Body), "died of:", job.Status.Error)
		_ = orders.Redrive(ctx, job.ID) // or Discard
	}
	stats, _ := orders.Stats(ctx)
	fmt.Println(stats.Dead, stats.Paused, orders.Resume(ctx))
	// Output:
	// tea died of: no such item
	// 0 true <nil>
}

// Any number of processes can run this, and together they keep one pace.
func Example_fleet() {
	engine, err := jetstream.Open(jetstream.Options{URL: "nats://host1,host2,host3"})
	if err != nil {
		return
	}
	defer engine.Close()
	redis, err := redispace.Open(redispace.Options{URL: "redis://host4"})
	if err != nil {
		return
	}
	defer redis.Close()
	orders, _ := queue.Open(queue.Options{Engine: engine, Name: "orders"})
	defer orders.Close()
	_ = orders.Work(context.Background(), queue.WorkOptions{Rate: "2000/s", Concurrency: 32, Shared: redis}, func(_ context.Context, job queue.Job) queue.Result {
		return queue.Result{Answer: append([]byte("did "), job.Body...)}
	})
}

func Example_kafka() {
	_, err := kafka.Open(kafka.Options{URL: "kafka://user:password@127.0.0.1:9092?tls=true"})
	fmt.Println(err)
	// Output: kafka: SASL needs a user, a password, and the option sasl, which is plain, scram-sha-256 or scram-sha-512
}
