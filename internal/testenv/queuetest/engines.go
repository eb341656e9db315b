// Package queuetest has the conformance suite that every engine of the queue must pass, and the rig
// that the suite and the queue's other tests use.
//
// rig.go has the rig, and engines.go connects to brokers. suite.go lists the cases, which are there
// and in refusals.go and failures.go.
package queuetest

import (
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/jetstream"
	"github.com/weirhq/weir/queue/kafka"
)

// Opener returns the engine under test, and arranges to close it. Each call stands for a process of
// its own, so it should make a new connection if the engine allows several.
type Opener func(*testing.T) queue.Engine

// At returns an Opener that connects to the Kafka or NATS broker at url, or fails the test.
func At(url, namespace string) Opener {
	return func(t *testing.T) queue.Engine {
		t.Helper()
		engine, err := connect(t, url, namespace)
		testenv.NoError(t, err)
		return engine
	}
}

// ExpectRefusal reports an error unless connecting to url fails with a message that, in lower case,
// contains want. The message must not reveal the password.
func ExpectRefusal(t *testing.T, url, want, password string) {
	t.Helper()
	_, err := connect(t, url, "")
	if err == nil || !strings.Contains(strings.ToLower(err.Error()), want) || strings.Contains(err.Error(), password) {
		t.Errorf("%s: got %v, want %q", url, err, want)
	}
}

// connect opens the engine that the URL's scheme names, and closes it when the test ends.
func connect(t *testing.T, url, namespace string) (queue.Engine, error) {
	var engine interface {
		queue.Engine
		Close()
	}
	var err error
	if strings.HasPrefix(url, "kafka") {
		engine, err = kafka.Open(kafka.Options{URL: url, Namespace: namespace})
	} else {
		engine, err = jetstream.Open(jetstream.Options{URL: url, Namespace: namespace})
	}
	if err != nil {
		return nil, err
	}
	t.Cleanup(engine.Close)
	return engine, nil
}
