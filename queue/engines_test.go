package queue_test

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
	"github.com/weirhq/weir/queue/jetstream"
	"github.com/weirhq/weir/queue/kafka"
)

func must[T any](t *testing.T) func(T, error) T {
	return func(value T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openEmbedded(t *testing.T, dir string) *embedded.Engine {
	e, err := embedded.Open(embedded.Options{Dir: dir})
	check(t, err)
	t.Cleanup(e.Close)
	return e
}

// connect opens the engine that a URL names.
func connect(t *testing.T, address, namespace string) (e queue.Engine, err error) {
	var opened interface {
		queue.Engine
		Close()
	}
	if strings.HasPrefix(address, "kafka") {
		opened, err = kafka.Open(kafka.Options{URL: address, Namespace: namespace})
	} else {
		opened, err = jetstream.Open(jetstream.Options{URL: address, Namespace: namespace})
	}
	if err == nil {
		t.Cleanup(opened.Close)
	}
	return opened, err
}

func startNATS(t *testing.T, options server.Options) *server.Server {
	options.Host, options.NoSigs, options.JetStream = "127.0.0.1", true, true
	if options.Port == 0 {
		options.Port = server.RANDOM_PORT
	}
	if options.StoreDir == "" {
		options.StoreDir = t.TempDir()
	}
	s, err := server.NewServer(&options)
	check(t, err)
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	if !s.ReadyForConnections(time.Minute) {
		t.Fatal("NATS did not start")
	}
	return s
}

func startNATSCluster(t *testing.T) string {
	var routes []*url.URL
	var hosts []string
	for range 3 {
		routes = append(routes, &url.URL{Scheme: "nats", Host: testenv.FreeAddress(t)})
	}
	for i, route := range routes {
		address, _ := net.ResolveTCPAddr("tcp", route.Host)
		s := startNATS(t, server.Options{ServerName: fmt.Sprint("s", i), Routes: routes, Cluster: server.ClusterOpts{Name: "c", Host: "127.0.0.1", Port: address.Port}})
		hosts = append(hosts, s.Addr().String())
	}
	return "nats://" + strings.Join(hosts, ",")
}

func startKafka(t *testing.T, options ...kfake.Opt) (*kfake.Cluster, string) {
	cluster, err := kfake.NewCluster(options...)
	check(t, err)
	t.Cleanup(cluster.Close)
	return cluster, strings.Join(cluster.ListenAddrs(), ",")
}

// TestConformance runs one suite on every engine. WEIR_TEST_KAFKA and WEIR_TEST_NATS are URLs of others, on which it leaves its topics or streams.
func TestConformance(t *testing.T) {
	fromEnvironment := func(name string) func(*testing.T) string {
		return func(t *testing.T) string {
			if os.Getenv(name) == "" {
				t.Skip(name + " names no broker")
			}
			return os.Getenv(name)
		}
	}
	for name, start := range map[string]func(*testing.T) string{
		"embedded":  func(*testing.T) string { return "" },
		"jetstream": startNATSCluster,
		"kfake": func(t *testing.T) string {
			_, hosts := startKafka(t, kfake.NumBrokers(3))
			return "kafka://" + hosts + "?partitions=4"
		},
		"other kafka": fromEnvironment("WEIR_TEST_KAFKA"), "other nats": fromEnvironment("WEIR_TEST_NATS"),
	} {
		t.Run(name, func(t *testing.T) {
			address, namespace := start(t), "test-"+rand.Text()[:8]
			// Each call stands for a process of its own, but on the embedded engine, which has only one.
			open := func(t *testing.T) queue.Engine { return must[queue.Engine](t)(connect(t, address, namespace)) }
			if address == "" {
				e := openEmbedded(t, t.TempDir())
				open = func(*testing.T) queue.Engine { return e }
			}
			runSuite(t, open)
		})
	}
}

func TestTLSAndAccounts(t *testing.T) {
	cert, key := testenv.Certificate(t)
	serverTLS := func() *tls.Config { return must[*tls.Config](t)(tlsconfig.Server("", cert, key)) }
	nats := startNATS(t, server.Options{TLSConfig: serverTLS(), TLSTimeout: 30, AuthTimeout: 30, Username: "u", Password: "p@ss/word"}).Addr().String()
	cluster, brokers := startKafka(t, kfake.NumBrokers(1), kfake.TLS(serverTLS()), kfake.EnableSASL(),
		kfake.Superuser("PLAIN", "u", "p@ss/word"), kfake.Superuser("SCRAM-SHA-256", "u", "p@ss/word"), kfake.Superuser("SCRAM-SHA-512", "u", "p@ss/word"))
	const account = "u:p%40ss%2Fword@"
	for i, address := range []string{
		"nats://" + account + nats + "?ca=" + cert, "kafka://" + account + brokers + "?sasl=plain&ca=" + cert,
		"kafka://" + account + brokers + "?sasl=SCRAM-SHA-256&ca=" + cert, "kafka://" + account + brokers + "/?sasl=scram-sha-512&tls=true&ca=" + cert,
	} {
		r := newRig(t, func(t *testing.T) queue.Engine { return must[queue.Engine](t)(connect(t, address, fmt.Sprint("n", i))) }, queue.Options{})
		r.work(r.Queue, queue.WorkOptions{}, succeed)
		r.await(r.enqueue("a"), queue.Done)
	}
	// kfake hangs up on a wrong password, where Kafka says why.
	cluster.ControlKey(kmsg.SASLAuthenticate.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		cluster.KeepControl()
		refusal := request.ResponseKind().(*kmsg.SASLAuthenticateResponse)
		refusal.ErrorCode = kerr.SaslAuthenticationFailed.Code
		return refusal, nil, true
	})
	for address, want := range map[string]string{
		"nats://u:hunter2@" + nats + "?ca=" + cert:                          "authorization",
		"nats://u:hunter2@" + nats + "?tls=true":                            "certificate",
		"kafka://u:hunter2@" + brokers + "?sasl=scram-sha-512&ca=" + cert:   "sasl",
		"kafka://u:hunter2@" + brokers + "?sasl=scram-sha-512&tls=1":        "certificate",
		"kafka://u:hunter2@" + brokers:                                      "the option sasl",
		"kafka://u:hunter2/x@" + brokers:                                    "percent-encoded",
		"nats://u:hunter2?x@" + nats:                                        "percent-encoded",
		"nats://u:hunter2@" + nats + "?replica=3":                           "unknown option",
		"nats://u:hunter2@" + nats + "?replicas=0":                          "from 1 to 5",
		"nats://u:hunter2@" + nats + "?tls":                                 "true or false",
		"nats://u:hunter2@" + nats + "?tls=false&ca=" + cert:                "tls=false",
		"nats://u:hunter2@" + nats + "?tls=true&creds=" + cert + ".missing": "no such file",
		"nats://": "must be like",
	} {
		if _, err := connect(t, address, ""); err == nil || !strings.Contains(strings.ToLower(err.Error()), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", address, err, want)
		}
	}
}

func TestWorkersFollowATopicThatIsMadeAnew(t *testing.T) {
	t.Parallel()
	_, hosts := startKafka(t, kfake.NumBrokers(1))
	r := newRig(t, func(t *testing.T) queue.Engine {
		return must[queue.Engine](t)(connect(t, "kafka://"+hosts+"?partitions=1", "test"))
	}, queue.Options{})
	deleted := make(chan struct{})
	r.work(r.Queue, queue.WorkOptions{}, func(context.Context, queue.Job) queue.Result { <-deleted; return queue.Result{} })
	r.enqueue("running")
	testenv.Eventually(t, "the job to start", func() bool { return len(r.attempts()) > 0 })
	admin := must[*kadm.Client](t)(kadm.NewOptClient(kgo.SeedBrokers(hosts)))
	defer admin.Close()
	must[kadm.DeleteTopicResponse](t)(admin.DeleteTopic(t.Context(), broker.Prefix("test", r.options.Name)+"-jobs"))
	close(deleted)
	testenv.Eventually(t, "a job of the new topic to run", func() bool {
		_, _ = r.Enqueue(t.Context(), []byte("new"))
		time.Sleep(200 * time.Millisecond)
		return len(r.attempts()) > 1
	})
}
