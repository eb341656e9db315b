package queue_test

import (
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

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/queuetest"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

func openEmbedded(t *testing.T, dir string) *embedded.Engine {
	e, err := embedded.Open(embedded.Options{Dir: dir})
	testenv.NoError(t, err)
	t.Cleanup(e.Close)
	return e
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
	testenv.NoError(t, err)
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

// TestConformance runs the suite on the embedded engine and on three JetStream servers. e2e/queues
// runs it on kfake. WEIR_TEST_KAFKA and WEIR_TEST_NATS take the URLs of other brokers, on which the
// suite leaves its topics or streams.
func TestConformance(t *testing.T) {
	t.Run("embedded", func(t *testing.T) {
		// Only one process can open the embedded engine, so all the queues share it.
		e := openEmbedded(t, t.TempDir())
		queuetest.RunSuite(t, func(*testing.T) queue.Engine { return e })
	})
	t.Run("jetstream", func(t *testing.T) {
		testenv.SkipIfShort(t)
		queuetest.RunSuite(t, queuetest.At(startNATSCluster(t), "test"))
	})
	for name, variable := range map[string]string{"other kafka": "WEIR_TEST_KAFKA", "other nats": "WEIR_TEST_NATS"} {
		t.Run(name, func(t *testing.T) {
			if os.Getenv(variable) == "" {
				t.Skip(variable + " names no broker")
			}
			queuetest.RunSuite(t, queuetest.At(os.Getenv(variable), "test-"+rand.Text()[:8]))
		})
	}
}

func TestNATSWithTLSAndAccounts(t *testing.T) {
	cert, key := testenv.Certificate(t)
	serverTLS := testenv.Must[*tls.Config](t)(tlsconfig.Server("", cert, key))
	nats := startNATS(t, server.Options{TLSConfig: serverTLS, TLSTimeout: 30, AuthTimeout: 30, Username: "u", Password: "p@ss/word"}).Addr().String()
	r := queuetest.NewRig(t, queuetest.At("nats://u:p%40ss%2Fword@"+nats+"?ca="+cert, "n"), queue.Options{})
	r.StartWorker(r.Queue, queue.WorkOptions{}, queuetest.Succeed)
	r.Await(r.Add("a"), queue.Done)
	for address, want := range map[string]string{
		"nats://u:hunter2@" + nats + "?ca=" + cert:                          "authorization",
		"nats://u:hunter2@" + nats + "?tls=true":                            "certificate",
		"nats://u:hunter2?x@" + nats:                                        "percent-encoded",
		"nats://u:hunter2@" + nats + "?replica=3":                           "unknown option",
		"nats://u:hunter2@" + nats + "?replicas=0":                          "from 1 to 5",
		"nats://u:hunter2@" + nats + "?tls":                                 "true or false",
		"nats://u:hunter2@" + nats + "?tls=false&ca=" + cert:                "tls=false",
		"nats://u:hunter2@" + nats + "?tls=true&creds=" + cert + ".missing": "no such file",
		"nats://": "must be like",
	} {
		queuetest.ExpectRefusal(t, address, want, "hunter2")
	}
}
