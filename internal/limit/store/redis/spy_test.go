package redis

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/redis/rueidis"
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

// spy counts the calls of the main script that a store makes through its Redis client for the tables
// of the scope Live. It sees no heartbeat, no probe, and no call on a direct connection.
type spy struct {
	// calls counts all calls, wide those that declare no key, wrapped those whose input is an array,
	// and withOthers those that have a step which is not plain.
	calls, wide, wrapped, withOthers atomic.Int64
	// plain counts the charges that plain.lua applied, and deferred those that it left to steps.lua.
	plain, deferred atomic.Int64
}

// spyOn makes the store use its client through a spy.
func spyOn(s *Store) *spy {
	seen := &spy{}
	var client rueidis.Client = &spiedClient{*s.connection.current.Load(), seen}
	s.connection.current.Store(&client)
	return seen
}

type spiedClient struct {
	rueidis.Client
	spy *spy
}

func (c *spiedClient) Do(ctx context.Context, command rueidis.Completed) rueidis.RedisResult {
	words := slices.Clone(command.Commands())
	result := c.Client.Do(ctx, command)
	c.spy.note(words, result)
	return result
}

func (c *spiedClient) DoMulti(ctx context.Context, commands ...rueidis.Completed) []rueidis.RedisResult {
	var words [][]string
	for i := range commands {
		words = append(words, slices.Clone(commands[i].Commands()))
	}
	results := c.Client.DoMulti(ctx, commands...)
	for i := range results {
		c.spy.note(words[i], results[i])
	}
	return results
}

func (c *spiedClient) Nodes() map[string]rueidis.Client {
	nodes := c.Client.Nodes()
	for address, node := range nodes {
		nodes[address] = &spiedClient{node, c.spy}
	}
	return nodes
}

func (s *spy) note(words []string, result rueidis.RedisResult) {
	if words[0] != "EVALSHA" || words[1] != mainScript().digest || !strings.Contains(strings.Join(words, ""), ":live:") {
		return
	}
	s.calls.Add(1)
	declared, _ := strconv.Atoi(words[2])
	arguments := words[3+declared:]
	if declared == 0 {
		s.wide.Add(1)
	}
	input := []byte(arguments[0])
	if msgp.NextType(input) == msgp.ArrayType {
		s.wrapped.Add(1)
		_, input, _ = msgp.ReadArrayHeaderBytes(input)
	}
	var head [inputHeadSize]any
	for i := range head {
		head[i], input, _ = msgp.ReadIntfBytes(input)
	}
	firstStep, firstGroup, hasOthers := head[3], head[4], head[5]
	if hasOthers == true {
		s.withOthers.Add(1)
	}
	reply, err := result.AsBytes()
	if hasGuard := len(arguments) > 2; err != nil || hasGuard || firstStep == firstGroup {
		return
	}
	r := replyReader{rest: reply}
	for i := range r.arraySize() {
		switch level := r.next(); {
		case i < replyHeadSize:
		case level == levelDeferred:
			s.deferred.Add(1)
		default:
			s.plain.Add(1)
		}
	}
}

// forbidDirect sends all of an idle store's calls through its client from now on.
func forbidDirect(t *testing.T, s *Store) {
	t.Helper()
	for _, r := range s.routes {
		testenv.Eventually(t, "an idle route", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			if len(r.inFlight) > 0 || !r.line.isDialling.CompareAndSwap(false, true) {
				return false
			}
			r.dropDirect()
			return true
		})
	}
}

// stopBackground ends a store's heartbeats, probes and updates of routes. The store goes on serving.
func stopBackground(s *Store) {
	s.stop()
	s.beating.Wait()
}

// awaitWide blocks until each lane's route makes wide calls to a primary that has that lane.
func awaitWide(t *testing.T, s *Store) {
	t.Helper()
	testenv.Eventually(t, "wide calls", func() bool {
		return !slices.ContainsFunc(s.lanes, func(l *lane) bool {
			p := l.route.Load().primary.Load()
			return p == nil || !p.lanes.has(l.number) || p.cluster != *s.connection.current.Load()
		})
	})
}

// keyIn returns the n-th key of a lane of a Cluster, as step takes it.
func keyIn(lane, n int) int {
	for key := 0; ; key++ {
		if text := keyOf(key); int(shardOf(&text)) == lane {
			if n == 0 {
				return key
			}
			n--
		}
	}
}

func keyOf(number int) (key store.Key) {
	key.Set([]byte(strconv.Itoa(number)))
	return key
}
