// Package kafkabroker stores queues in Kafka. A queue's FIFO queue is a topic with a consumer
// group. Each of its tables is a topic of one partition, which every process reads into an index in
// memory.
//
// kafkabroker.go opens the broker, topics.go creates and lists topics, and connection.go has a
// queue's Kafka clients. queue.go implements the FIFO queue and receiver.go consumes it, while
// commit.go and progress.go record which entries have been acknowledged. table.go and index.go
// implement the tables.
package kafkabroker

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Broker implements broker.Broker on Kafka. It holds only settings, since each of its queues has
// its own connections. It is safe for concurrent use.
type Broker struct {
	options                     []kgo.Opt
	namespace                   string
	replicas, partitions, hosts int
	catalog                     broker.Catalog
}

// Open parses the URL, and tries to reach Kafka for up to three seconds. It returns an error if the
// URL is invalid, or a server rejects the credentials or has an untrusted certificate. It succeeds
// if no server responds.
func Open(url, namespace string) (*Broker, error) {
	a, err := broker.ParseAddress(url, "kafka", "9092", "sasl", "partitions")
	if err != nil {
		return nil, err
	}
	partitions, err := a.Count("partitions", 1000)
	if err != nil {
		return nil, err
	}
	b := &Broker{namespace: namespace, replicas: a.Replicas, partitions: cmp.Or(partitions, 12), hosts: len(a.Hosts)}
	b.options = []kgo.Opt{
		kgo.SeedBrokers(a.Hosts...),
		kgo.ClientID("weir"),
		kgo.DisableClientMetrics(),
		kgo.DialTimeout(3 * time.Second),
		kgo.MetadataMinAge(250 * time.Millisecond),
		kgo.FetchMaxWait(500 * time.Millisecond),
		kgo.FetchMaxBytes(4 << 20),
		kgo.FetchMaxPartitionBytes(256 << 10),
	}
	if a.TLS != nil {
		b.options = append(b.options, kgo.DialTLSConfig(a.TLS))
	}
	if a.User != nil || a.Options.Has("sasl") {
		mechanism, err := mechanismOf(a)
		if err != nil {
			return nil, err
		}
		b.options = append(b.options, kgo.SASL(mechanism))
	}
	return b, b.checkCredentials()
}

// mechanismOf returns the SASL mechanism that the address asks for.
func mechanismOf(a broker.Address) (sasl.Mechanism, error) {
	user := a.User.Username()
	password, _ := a.User.Password()
	if user != "" && password != "" {
		switch strings.ToLower(a.Options.Get("sasl")) {
		case "plain":
			return plain.Auth{User: user, Pass: password}.AsMechanism(), nil
		case "scram-sha-256":
			return scram.Auth{User: user, Pass: password}.AsSha256Mechanism(), nil
		case "scram-sha-512":
			return scram.Auth{User: user, Pass: password}.AsSha512Mechanism(), nil
		}
	}
	return nil, errors.New(
		"SASL needs a user, a password, and the option sasl, which is plain, scram-sha-256 or scram-sha-512",
	)
}

// checkCredentials pings Kafka, and returns an error only if authentication or the certificate
// check fails.
func (b *Broker) checkCredentials() error {
	client, err := b.newClient()
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Second)
	defer cancel()
	err = client.Ping(ctx)
	if errors.Is(err, kerr.SaslAuthenticationFailed) || errors.Is(err, kerr.UnsupportedSaslMechanism) ||
		errors.As(err, new(*tls.CertificateVerificationError)) {
		return fmt.Errorf("connect to Kafka: %w", err)
	}
	return nil
}

func (b *Broker) newClient(options ...kgo.Opt) (*kgo.Client, error) {
	return kgo.NewClient(append(options, b.options...)...)
}

// Queue returns a handle on the named queue. It does no I/O.
func (b *Broker) Queue(name string) broker.Queue {
	return &queue{Broker: b, prefix: broker.Prefix(b.namespace, name)}
}

// Close does nothing, since each queue closes its own connections.
func (b *Broker) Close() {}
