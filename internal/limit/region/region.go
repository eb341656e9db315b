// Package region shares limits between regions that each have their own store.
//
// A limit with a home region is charged in that region's store, over HTTP: see home.go, with
// peer.go as the client and handler.go as the server.
//
// A split limit is charged locally, against this region's share of it (split.go, shares.go). In the
// background, each node watches its busy counters (watch.go), estimates their demand (demand.go),
// works out what the region needs (position.go), and trades unspent shares with other regions
// (borrow.go, lend.go, handover.go). ledger.go says why the loans never add up to more than the
// limit, and budget_loans.go keeps them safe if a store loses its data.
//
// Shares are in millionths of a limit, and instants are microseconds on the store's clock.
package region

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// DefaultTimeout bounds a call to another region if Options.Timeout is zero.
const DefaultTimeout = 500 * time.Millisecond

// Options say which region a node is in, and how it reaches the others. The zero value is a node in
// no region.
type Options struct {
	// Name is the node's own region.
	Name string
	// Peers has the URLs of each other region's nodes, by region.
	Peers map[string][]string
	// Token is the secret that all regions share. It is sent with each call, and required of
	// callers.
	Token string
	// TLS configures calls to https URLs. It may be nil.
	TLS *tls.Config
	// Timeout bounds one call to another region.
	Timeout time.Duration
}

// Check returns an error if the options are invalid or incomplete. It does no I/O.
func (o *Options) Check() error {
	switch {
	case o.Name == "" && len(o.Peers) > 0:
		return errors.New("a node with region peers needs a region of its own")
	case len(o.Peers) > 0 && strings.TrimSpace(o.Token) == "":
		return errors.New("region peers need a region token, which all regions share")
	case o.Timeout < 0:
		return errors.New("the region timeout cannot be negative")
	case o.Name != "" && !policy.IsRegion(o.Name):
		return fmt.Errorf("%.64q cannot be a region's name; %s", o.Name, policy.RegionAdvice)
	}
	for name, urls := range o.Peers {
		if !policy.IsRegion(name) {
			return fmt.Errorf("%.64q cannot be a region's name; %s", name, policy.RegionAdvice)
		}
		if len(urls) == 0 || slices.ContainsFunc(urls, func(u string) bool { return !isNodeURL(u) }) {
			return fmt.Errorf("region %s needs URLs like https://10.0.0.1:8080", name)
		}
	}
	return authtoken.Check(strings.TrimSpace(o.Token))
}

// CheckPolicy returns an error if the policy has a limit that this node cannot enforce: the node
// has no region, no share of a split limit, or no peer in a limit's home region.
func (o *Options) CheckPolicy(p *policy.Policy) error {
	for _, l := range p.AllLimits() {
		s := l.Sharing
		switch {
		case s == nil || s.Split == nil && s.Home == "":
		case o.Name == "":
			return fmt.Errorf("limit %q is shared between regions, and this node has no region (--region)", l.Name)
		case s.Split != nil && s.Split[o.Name] == 0:
			return fmt.Errorf(
				"limit %q has no share for this node's region, %s, only for %s",
				l.Name,
				o.Name,
				strings.Join(slices.Sorted(maps.Keys(s.Split)), ", "),
			)
		case s.Home != "" && s.Home != o.Name && o.Peers[s.Home] == nil:
			return fmt.Errorf(
				"limit %q is decided in region %s, and this node has no peer there (--region-peer %[2]s=URL)",
				l.Name,
				s.Home,
			)
		}
	}
	return nil
}

// Store is a store.Store that wraps one region's own store, and enforces the limits that regions
// share. It is also the http.Handler that serves other regions. It is safe for concurrent use.
type Store struct {
	local        store.Store
	localTimeout time.Duration
	name, token  string
	// peers lists the clients for the other regions, sorted by name.
	peers []*peer
	// splits holds the state of each split limit, by the ID of their table.
	splits   atomic.Pointer[map[uint64]*split]
	unpacker store.Unpacker
	clock    storeClock
	views    views
	watched  watchList
	trends   trends
	events   *event.Sink

	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a Store that wraps local, the region's own store, and starts trading with the other
// regions in the background. timeout is the longest that a step on local may take. The caller must
// close the Store.
func New(local store.Store, timeout time.Duration, options Options, events *event.Sink) *Store {
	s := &Store{
		local:        local,
		localTimeout: timeout,
		name:         options.Name,
		token:        strings.TrimSpace(options.Token),
		events:       events,
	}
	s.splits.Store(&map[uint64]*split{})
	s.clock.start = time.Now()
	s.views.noLedger.Kind = algorithm.Note
	s.clock.set(time.Now().UnixMicro()) // This serves until the store reports its own time.
	options.Token = s.token
	options.Timeout = cmp.Or(options.Timeout, DefaultTimeout)
	for _, name := range slices.Sorted(maps.Keys(options.Peers)) {
		// Peers may include this region, so that every region can be given the same list.
		if name != s.name {
			s.peers = append(s.peers, newPeer(name, options, events))
		}
	}
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	s.running.Go(func() { s.keepRecords(ctx) })
	for _, p := range s.peers {
		s.running.Go(func() { s.trade(ctx, p) })
	}
	return s
}

// SetPolicy tells the Store which limits are split. Call it before any charge under next or under
// candidate, which may be nil. The limits of the previous policies stay split, for calls that are
// still in flight. It blocks for up to 250 ms to record the shares in the local store.
func (s *Store) SetPolicy(next *policy.Policy, previous []*policy.Policy, candidate *policy.Policy) {
	var limits []*policy.Limit
	for _, p := range append(previous, cmp.Or(candidate, next), next) {
		limits = append(limits, p.AllLimits()...)
	}
	before := *s.splits.Load()
	splits := map[uint64]*split{}
	for _, l := range limits {
		if l.Sharing != nil && l.Sharing.Split != nil {
			splits[l.Table.ID] = s.newSplit(l, before[l.Table.ID])
		} else {
			delete(splits, l.Table.ID)
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), recordTimeout)
	defer cancel()
	s.recordShares(ctx, splits)
	s.splits.Store(&splits)
	s.warnOfShares(next, splits, before)
}

// warnOfShares emits a warning for each split limit whose set of regions has changed, and for each
// of its regions in which this node has no peer.
func (s *Store) warnOfShares(p *policy.Policy, splits, before map[uint64]*split) {
	for _, l := range p.AllLimits() {
		sp := splits[l.Table.ID]
		old := before[l.Table.ID]
		if sp == nil {
			continue
		}
		warn := func(warning string) {
			limit := slog.String("limit", l.Name)
			s.events.Emit(slog.LevelWarn, event.PolicyWarning, limit, slog.String("warning", warning))
		}
		if old != nil && !slices.Equal(regionsOf(old.shares), regionsOf(sp.shares)) {
			warn("a region was added or removed, so until what was used under the old shares no longer counts, " +
				"all together can pass the limit by the share that moved")
		}
		for _, region := range slices.Sorted(maps.Keys(sp.shares)) {
			if s.placeOfRegion(region) == nowhere {
				warn("this node has no peer in region " + region + ", so it cannot borrow from there")
			}
		}
	}
}

// Count returns the number of regions, including this node's own.
func (s *Store) Count() int { return 1 + len(s.peers) }

// Close stops the background work and waits for it. It leaves the local store open, and always
// returns nil.
func (s *Store) Close() error {
	s.stop()
	s.running.Wait()
	for _, p := range s.peers {
		p.transport.CloseIdleConnections()
	}
	return nil
}
