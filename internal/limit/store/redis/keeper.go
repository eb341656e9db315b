package redis

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// holdLife is how long budgets wait for a node that does not come to restore its copy.
	holdLife = 2 * time.Second
	// heldPause is the time between beats while they wait.
	heldPause = 20 * time.Millisecond
	// rosterLife is how long a node with a data dir counts after it has stopped.
	rosterLife = time.Hour
	// claimLife is how long a node's word that it is alone keeps a new one waiting.
	claimLife = time.Second
)

// refusal is why a script would not touch budgets, as epoch.lua numbers it.
type refusal int64

const (
	// restoring is the node's own refusal, while it restores its copy or waits for other nodes to.
	restoring refusal = 0
	// notCurrent says that the marker does not match the node's position, or that a hold is in force.
	notCurrent refusal = 1
	// hashMissing says that a hash is gone although the marker is current, as after an eviction.
	hashMissing refusal = 2
)

// noLoss takes the place of the time since a loss in a heartbeat's reply, if there was no loss.
const noLoss = -1

func (refusal) Error() string { return "Redis has lost data, and its budgets are being restored" }

// position is what a node was last told by a lane's marker.
type position struct {
	// epoch is the one that the node's copy has been restored to, and 0 before the first beat.
	epoch int64
	// seen is the last stamp that the node was given.
	seen int64
}

// keeper looks after the budgets of one lane. While the node has any, it beats on the lane's
// marker, restores the node's copy after a loss, and keeps that copy up to date.
type keeper struct {
	budgets *budgets
	lane    *lane
	marker  string
	woken   chan struct{}
	// ready says that the script is expected to take budgets.
	ready atomic.Bool
	// settled is the set of tables that was tracked when a whole round last went well.
	settled atomic.Pointer[map[string]store.Counted]
	// known has the names of the tables that were scanned whole while the node was alone.
	known atomic.Pointer[map[string]bool]

	mu sync.Mutex
	at position
	// becameReady is closed when the keeper does, and cause says why it has not.
	becameReady chan struct{}
	cause       error
	// unreadySince is zero while no step has had to wait.
	unreadySince time.Time
	missesHash   bool

	// The rest belongs to the keeper's goroutine.
	lastBeat time.Time
	scan     scan
	// isFromFile says that the position was read from the data dir, and has not been confirmed. The
	// saved copy may then have counters of a later epoch, which must not be added to themselves.
	isFromFile bool
	// sawOutage says that Redis has been down while the node ran.
	sawOutage bool
}

func newKeeper(b *budgets, l *lane) *keeper {
	return &keeper{
		budgets: b, lane: l, marker: markerName(b.store.namespace, l.number),
		woken: make(chan struct{}, 1), becameReady: make(chan struct{}), cause: errTimeout,
	}
}

func (k *keeper) isReady() bool { return k.ready.Load() }

func (k *keeper) hasSettled(tracked *map[string]store.Counted) bool {
	return k.settled.Load() == tracked
}

// knowsAllOf reports whether the copy of a table is sure to be as Redis has it.
func (k *keeper) knowsAllOf(table *store.Table) bool {
	if k.budgets.wasPaused() {
		return false
	}
	known := k.known.Load()
	return known != nil && (*known)[table.Name] && k.budgets.store.Health().Nodes == 1
}

func (k *keeper) position() position {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.at
}

// saw takes a stamp that the node was given. One of an earlier epoch says nothing any more.
func (k *keeper) saw(stamp int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if stamp >= k.at.epoch {
		k.at.seen = max(k.at.seen, stamp)
	}
}

func (k *keeper) wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

// refused takes the refusal of a call that named that epoch.
func (k *keeper) refused(why refusal, epoch int64) {
	k.mu.Lock()
	k.missesHash = k.missesHash || why == hashMissing && epoch == k.at.epoch
	k.mu.Unlock()
	k.setReady(why)
	k.wake()
}

// setReady takes nil, or the reason why budgets must wait.
func (k *keeper) setReady(cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.cause = cause
	switch wasReady := k.ready.Swap(cause == nil); {
	case cause == nil && !wasReady:
		close(k.becameReady)
		k.unreadySince = time.Time{}
	case cause != nil && wasReady:
		k.becameReady = make(chan struct{})
	}
}

// await returns nil once budgets can be charged. Only the first steps to find that they
// cannot wait at all: no later one waits beyond the first one's patience.
func (k *keeper) await(ctx context.Context, patience time.Duration) error {
	k.mu.Lock()
	if k.unreadySince.IsZero() && k.cause != nil {
		k.unreadySince = time.Now()
		k.wake()
	}
	becameReady := k.becameReady
	left := patience - time.Since(k.unreadySince)
	k.mu.Unlock()
	select {
	case <-becameReady:
	case <-ctx.Done():
	case <-time.After(left):
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.cause
}

// shards lists those whose counters go through the lane.
func (k *keeper) shards() (shards []uint8) {
	for shard := k.lane.number; shard < shardCount; shard += len(k.budgets.store.lanes) {
		shards = append(shards, uint8(shard))
	}
	return shards
}

// isNeeded spares Redis the beats of a node that has no budgets.
func (k *keeper) isNeeded() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.at.epoch != 0 || !k.unreadySince.IsZero() || len(*k.budgets.tracked.Load()) > 0
}

func (k *keeper) run(stop context.Context) {
	for stop.Err() == nil {
		pause := beatEvery
		if k.lane.refusal() != nil {
			k.sawOutage = true
			k.scan.began = time.Time{}
		} else if k.isNeeded() && k.round(stop) {
			pause = heldPause
		}
		select {
		case <-stop.Done():
		case <-k.woken:
		case <-time.After(pause):
		}
	}
	// A node without a data dir never comes back, and need not stay in the roster.
	if k.isReady() && k.lane.refusal() == nil {
		leaving, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = k.beat(leaving, false, k.budgets.file == nil) // otherwise its field is pruned
	}
}

// round reports whether it waits for other nodes, so that the next should come soon.
func (k *keeper) round(stop context.Context) (waits bool) {
	tracked := k.budgets.tracked.Load()
	isAlone := k.budgets.store.Health().Nodes == 1
	reply, err := k.beat(stop, isAlone, false)
	for err == nil && reply.mustRestore {
		k.setReady(restoring)
		err = k.restore(stop, reply.epoch)
		if err == nil {
			reply, err = k.beat(stop, isAlone, false)
		}
	}
	switch {
	case err != nil:
		// An outage is the lane's to find. Until then, the script decides.
		if !k.isReady() {
			k.setReady(fmt.Errorf("restore the budgets: %w", err))
		}
		return false
	case reply.isHeld:
		k.setReady(restoring)
		return true
	}
	k.setReady(nil)
	k.scanSome(stop, *tracked, isAlone && !reply.anotherIsAlone)
	if !reply.anotherIsAlone {
		k.settled.Store(tracked)
	}
	return reply.anotherIsAlone
}

// call bounds a maintenanceCall, and ends it if the lane goes down.
func (k *keeper) call(ctx context.Context, c maintenanceCall) (rueidis.RedisMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, max(k.budgets.store.timeout, redisconn.StuckAfter))
	defer cancel()
	defer context.AfterFunc(k.lane.calls.Load(), cancel)()
	c.keys = append(c.keys, k.marker)
	c.arguments["node"] = k.budgets.node
	return k.budgets.store.run(ctx, c)
}

// firstHold is how long a new node that finds no marker waits for others to come with copies.
// It cannot tell a Redis that was never used from one that has just lost its data.
func (k *keeper) firstHold() time.Duration {
	switch {
	case len(*k.budgets.tracked.Load()) == 0:
		return 0
	case k.sawOutage:
		return holdLife
	}
	return beatEvery * 3 / 2
}

type beatReply struct {
	epoch               int64
	mustRestore, isHeld bool
	// anotherIsAlone says that a node has yet to learn of this one. In an outage it would spend all that is left.
	anotherIsAlone bool
}

var errBadReply = errors.New("unreadable reply from a script")

func (k *keeper) beat(ctx context.Context, isAlone, isLeaving bool) (beatReply, error) {
	b := k.budgets
	k.mu.Lock()
	at := k.at
	missesHash := k.missesHash
	k.mu.Unlock()
	away := time.Since(k.lastBeat)
	message, err := k.call(ctx, maintenanceCall{script: beatScript(), arguments: map[string]any{
		"epoch":      at.epoch,
		"seen":       at.seen,
		"missesHash": missesHash,
		"wasAway":    away > rosterLife/2,
		"firstHold":  k.firstHold().Microseconds(),
		"isAlone":    isAlone,
		"isLeaving":  isLeaving,
		// Nodes that keep no budgets have nothing to restore.
		"awaited":    min(b.store.Health().Nodes, int(b.roster.Load())),
		"hold":       holdLife.Microseconds(),
		"rosterLife": rosterLife.Microseconds(),
		"claimLife":  claimLife.Microseconds(),
	}})
	if err != nil {
		return beatReply{}, err
	}
	numbers, err := message.AsIntSlice()
	if err != nil || len(numbers) != 7 {
		return beatReply{}, errBadReply
	}
	stamp := numbers[1]
	roster := numbers[4]
	reply := beatReply{
		epoch:          numbers[0],
		mustRestore:    numbers[2] != 0,
		isHeld:         numbers[3] != 0,
		anotherIsAlone: numbers[5] != 0,
	}
	if sinceLoss := numbers[6]; sinceLoss != noLoss {
		b.hearOfLoss(time.Now().Add(-time.Duration(sinceLoss) * time.Microsecond))
	}
	// Others may have come and gone while this node was cut off.
	if away > beatLife || reply.mustRestore {
		k.known.Store(nil)
		k.scan = scan{}
	}
	if reply.mustRestore {
		return reply, nil
	}
	k.lastBeat = time.Now()
	k.isFromFile = false
	if !reply.isHeld {
		b.roster.Store(roster)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.at = position{reply.epoch, max(k.at.seen, stamp)}
	return reply, nil
}
