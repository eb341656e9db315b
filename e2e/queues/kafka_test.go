// Package queues tests the queue on kfake, an in-process server that speaks Kafka's protocol.
package queues

import (
	"context"
	"crypto/tls"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/queuetest"
	"github.com/weirhq/weir/queue"
)

func startKafka(t *testing.T, options ...kfake.Opt) (*kfake.Cluster, string) {
	cluster, err := kfake.NewCluster(options...)
	testenv.NoError(t, err)
	t.Cleanup(cluster.Close)
	return cluster, strings.Join(cluster.ListenAddrs(), ",")
}

func TestConformance(t *testing.T) {
	_, hosts := startKafka(t, kfake.NumBrokers(3))
	queuetest.RunSuite(t, queuetest.At("kafka://"+hosts+"?partitions=4", "test"))
}

func TestKafkaWithTLSAndAccounts(t *testing.T) {
	cert, key := testenv.Certificate(t)
	serverTLS := testenv.Must[*tls.Config](t)(tlsconfig.Server("", cert, key))
	cluster, brokers := startKafka(t, kfake.NumBrokers(1), kfake.TLS(serverTLS), kfake.EnableSASL(),
		kfake.Superuser("PLAIN", "u", "p@ss/word"), kfake.Superuser("SCRAM-SHA-256", "u", "p@ss/word"), kfake.Superuser("SCRAM-SHA-512", "u", "p@ss/word"))
	for i, options := range []string{"?sasl=plain", "?sasl=SCRAM-SHA-256", "/?sasl=scram-sha-512&tls=true"} {
		r := queuetest.NewRig(t, queuetest.At("kafka://u:p%40ss%2Fword@"+brokers+options+"&ca="+cert, fmt.Sprint("n", i)), queue.Options{})
		r.StartWorker(r.Queue, queue.WorkOptions{}, queuetest.Succeed)
		r.Await(r.Add("a"), queue.Done)
	}
	// kfake hangs up on a wrong password, where Kafka says why.
	cluster.ControlKey(kmsg.SASLAuthenticate.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		refusal := request.ResponseKind().(*kmsg.SASLAuthenticateResponse)
		refusal.ErrorCode = kerr.SaslAuthenticationFailed.Code
		return refusal, nil, true
	})
	for address, want := range map[string]string{
		"kafka://u:hunter2@" + brokers + "?sasl=scram-sha-512&ca=" + cert: "sasl",
		"kafka://u:hunter2@" + brokers + "?sasl=scram-sha-512&tls=1":      "certificate",
		"kafka://u:hunter2@" + brokers:                                    "the option sasl",
		"kafka://u:hunter2/x@" + brokers:                                  "percent-encoded",
	} {
		queuetest.ExpectRefusal(t, address, want, "hunter2")
	}
}

func TestWorkersFollowATopicThatIsMadeAnew(t *testing.T) {
	t.Parallel()
	_, hosts := startKafka(t, kfake.NumBrokers(1))
	r := queuetest.NewRig(t, queuetest.At("kafka://"+hosts+"?partitions=1", "test"), queue.Options{})
	deleted := make(chan struct{})
	r.StartWorker(r.Queue, queue.WorkOptions{}, func(context.Context, queue.Job) queue.Result { <-deleted; return queue.Result{} })
	r.Add("running")
	testenv.Eventually(t, "the job to start", func() bool { return len(r.Attempts()) > 0 })
	admin := testenv.Must[*kadm.Client](t)(kadm.NewOptClient(kgo.SeedBrokers(hosts)))
	defer admin.Close()
	testenv.Must[kadm.DeleteTopicResponse](t)(admin.DeleteTopic(t.Context(), broker.Prefix("test", r.Options.Name)+"-jobs"))
	close(deleted)
	testenv.Eventually(t, "a job of the new topic to run", func() bool {
		_, _ = r.Enqueue(t.Context(), []byte("new"))
		time.Sleep(200 * time.Millisecond)
		return len(r.Attempts()) > 1
	})
}

func TestNewKafkaTopicsFlushEveryWrite(t *testing.T) {
	t.Parallel()
	_, host := startKafka(t, kfake.NumBrokers(1))
	queuetest.NewRig(t, queuetest.At("kafka://"+host, "test"), queue.Options{})
	client := testenv.Must[*kgo.Client](t)(kgo.NewClient(kgo.SeedBrokers(host)))
	defer client.Close()
	admin := kadm.NewClient(client)
	topics := testenv.Must[kadm.TopicDetails](t)(admin.ListTopics(t.Context()))
	flushed := 0
	for _, topic := range testenv.Must[kadm.ResourceConfigs](t)(admin.DescribeTopicConfigs(t.Context(), topics.Names()...)) {
		if slices.ContainsFunc(topic.Configs, func(c kadm.Config) bool { return c.Key == "flush.messages" && c.MaybeValue() == "1" }) {
			flushed++
		}
	}
	testenv.EqualText(t, "topics that flush", flushed, 5)
}
