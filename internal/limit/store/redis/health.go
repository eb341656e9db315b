package redis

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	beatEvery = 250 * time.Millisecond
	// beatLife is how long a node that was killed still counts.
	beatLife = 5 * time.Second
	// beatsKept counts are remembered, and the highest stands, since after an
	// outage the first node back finds itself alone.
	beatsKept = 20
	// beatsUntilKnown gives the others time to count a new node and to shrink their leases.
	beatsUntilKnown = 4

	inspectEvery = time.Minute
)

type health struct {
	current atomic.Pointer[store.Health]
	mu      sync.Mutex
	// down has the cause for each lane that is.
	down map[int]error
	// returned asks for a look at what may be another server.
	returned chan struct{}
}

// Health implements store.Shared.
func (s *Store) Health() *store.Health { return s.health.current.Load() }

// Returned implements store.Shared.
func (s *Store) Returned(c *store.Charge) (at time.Time) {
	if returned := s.lanes[s.laneOf(c)].returned.Load(); returned != nil {
		at = *returned
	}
	return at
}

func (h *health) update(change func(*store.Health)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	next := *h.current.Load()
	change(&next)
	h.current.Store(&next)
}

func (s *Store) laneChanged(l *lane, cause error) {
	h := &s.health
	h.update(func(next *store.Health) {
		if cause == nil {
			delete(h.down, l.number)
			next.Returned = time.Now()
			l.returned.Store(new(next.Returned))
			select {
			case h.returned <- struct{}{}:
			default:
			}
		} else {
			h.down[l.number] = cause
			if next.Down == nil {
				// Other tags are on the same primary, and need not each cost a caller a timeout.
				for _, other := range s.lanes {
					other.doubt()
				}
			}
		}
		next.Down = nil
		for _, next.Down = range h.down {
			break
		}
	})
}

// beat holds a permit of a counter that every node shares, and so counts them.
// It also finds an outage while no request comes.
func (s *Store) beat(stop context.Context, counted chan<- struct{}) {
	rule := algorithm.Rule{Kind: algorithm.Permits, Limit: algorithm.MaxAmount, Period: beatLife.Microseconds()}
	step := &store.Step{
		Charges: []store.Charge{
			{Table: store.NewTable(store.Own, "nodes", ""), Rule: &rule, Cost: 1, Mode: store.Force},
		},
		Ticket: store.Ticket{Action: store.Try},
	}
	// A node that restarts takes its own place, and first goes by the count that it had.
	copy(step.Ticket.ID[:], s.node[1:])
	var counts [beatsKept]int
	counts[beatsKept-1] = s.Health().Nodes
	for beats, first := 0, true; stop.Err() == nil; first = false {
		if s.Apply(stop, step) == nil {
			counts[beats%beatsKept] = int(rule.Limit - step.Charges[0].Outcome.Remaining)
			beats++
			s.health.update(func(h *store.Health) {
				h.Nodes = slices.Max(counts[:])
				h.Known = h.Known || h.Nodes == 1 || beats > beatsUntilKnown
			})
		}
		if first {
			close(counted)
		}
		_ = sleep.For(stop, beatEvery) // the loop ends with it
	}
	step.Charges[0].Mode = store.Refund
	leaving, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = s.Apply(leaving, step) // otherwise the permit lapses
}

var evictionPattern = regexp.MustCompile(`maxmemory_policy:(\S+)`)

// inspect warns once of each server that may evict. Every key has a TTL, so the
// volatile policies do too. An account that may not run INFO gets no warning.
func (s *Store) inspect(stop context.Context, warn func(string)) {
	var warned []string
	for stop.Err() == nil {
		if client := s.link.current.Load(); client != nil {
			var warnings []string
			for address, server := range (*client).Nodes() {
				info, _ := server.Do(stop, server.B().Info().Section("memory").Build()).ToString()
				if found := evictionPattern.FindStringSubmatch(info); found != nil && found[1] != "noeviction" {
					warning := fmt.Sprintf(
						"Redis at %s has maxmemory-policy %s: once it is full it drops counters, and a dropped counter is a fresh allowance; set noeviction",
						address,
						found[1],
					)
					warnings = append(warnings, warning)
					if !slices.Contains(warned, warning) {
						warn(warning)
					}
				}
			}
			warned = warnings
		}
		select {
		case <-stop.Done():
		case <-s.health.returned:
		case <-time.After(inspectEvery):
		}
	}
}
