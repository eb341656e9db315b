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
	// holdLife is how long charges to budgets are held after a loss, for a node that has not
	// restored its copy.
	holdLife = 2 * time.Second
	// heldPause is the interval between heartbeats while the keeper waits for other nodes.
	heldPause = 20 * time.Millisecond
	// rosterLife is how long a node with a data dir stays in the roster after it has stopped.
	rosterLife = time.Hour
	// claimLife is how long a node's claim to be alone lasts, and so how long it can keep a new
	// node waiting.
	claimLife = time.Second
)

// refusal is the reason why budgets cannot be charged or read just now. The scripts return its
// numbers.
type refusal int64

const (
	// restoring is the node's own refusal, while it restores its copy or waits for other nodes to.
	restoring refusal = 0
	// notCurrent says that the marker does not match the node's position, or that a hold is in
	// force.
	notCurrent refusal = 1
	// hashMissing says that a hash is gone although the marker is current, as after an eviction.
	hashMissing refusal = 2
)

// noLoss takes the place of the time since a loss in a heartbeat's reply, if there was no loss.
const noLoss = -1

func (refusal) Error() string { return "Redis has lost data, and its budgets are being restored" }

// position is what a lane's marker last told the node. epoch.lua explains epochs and stamps.
type position struct {
	// epoch is the epoch that the node's copy has been restored to, or 0 before the first
	// heartbeat.
	epoch int64
	// seen is the last stamp that the node was given.
	seen int64
}

// keeper looks after the budgets of one lane. While the node has budgets, the keeper sends
// heartbeats to the lane's marker, restores the node's copy after a loss, and keeps that copy up to
// date.
type keeper struct {
	budgets *budgets
	lane    *lane
	marker  string
	woken   chan struct{}
	// ready says that the script is expected to accept charges to budgets.
	ready atomic.Bool
	// settled is the set of tables that was tracked during the last round that fully succeeded.
	settled atomic.Pointer[map[string]store.Counted]
	// exactTables has the names of the tables whose copy is exact, because they were scanned in
	// full while the node was alone.
	exactTables atomic.Pointer[map[string]bool]

	mu sync.Mutex
	at position
	// becameReady is closed when the keeper becomes ready. Until then, cause says why it is not
	// ready.
	becameReady chan struct{}
	cause       error
	// unreadySince is when the first step had to wait for the keeper, or zero if no step has had
	// to.
	unreadySince time.Time
	// missesHash says that a script found a hash missing, which the next heartbeat reports as a
	// loss.
	missesHash bool

	// Only the keeper's goroutine uses the remaining fields.
	lastBeat time.Time
	scan     scan
	// isFromFile says that the position was read from the data dir, and has not been confirmed. The
	// saved copy may then have counters of a later epoch, which Redis already has and which
	// must not be restored on top of themselves.
	isFromFile bool
	// sawOutage says that Redis has been down while the node ran.
	sawOutage bool
}

func newKeeper(b *budgets, l *lane) *keeper {
	return &keeper{
		budgets:     b,
		lane:        l,
		marker:      markerName(b.store.namespace, l.number),
		woken:       make(chan struct{}, 1),
		becameReady: make(chan struct{}),
		cause:       errTimeout,
	}
}

func (k *keeper) isReady() bool { return k.ready.Load() }

// hasSettled reports whether a round has fully succeeded with that set of tracked tables.
func (k *keeper) hasSettled(tracked *map[string]store.Counted) bool {
	return k.settled.Load() == tracked
}

// hasExactCopy reports whether the node's copy of a table is certain to equal what Redis has.
func (k *keeper) hasExactCopy(table *store.Table) bool {
	if k.budgets.wasPaused() {
		return false
	}
	known := k.exactTables.Load()
	return known != nil && (*known)[table.Name] && k.budgets.store.Health().Nodes == 1
}

func (k *keeper) position() position {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.at
}

// recordStamp records a stamp that the node was given. It ignores a stamp of an earlier epoch.
func (k *keeper) recordStamp(stamp int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if stamp >= k.at.epoch {
		k.at.seen = max(k.at.seen, stamp)
	}
}

// wake makes the keeper's next round start at once. It does not block.
func (k *keeper) wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

// refused handles a script's refusal of a call that named that epoch. It marks the keeper as not
// ready, and wakes it.
func (k *keeper) refused(why refusal, epoch int64) {
	k.mu.Lock()
	k.missesHash = k.missesHash || why == hashMissing && epoch == k.at.epoch
	k.mu.Unlock()
	k.setReady(why)
	k.wake()
}

// setReady marks the keeper as ready if cause is nil, and otherwise records why budgets must wait.
func (k *keeper) setReady(cause error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.cause = cause
	wasReady := k.ready.Swap(cause == nil)
	switch {
	case cause == nil && !wasReady:
		close(k.becameReady)
		k.unreadySince = time.Time{}
	case cause != nil && wasReady:
		k.becameReady = make(chan struct{})
	}
}

// await waits until budgets can be charged, and returns nil or the reason why they still cannot.
// The patience runs from the first step that had to wait, so once it is used up, later steps fail
// at once.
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

// shards returns the shards whose counters go through the keeper's lane.
func (k *keeper) shards() (shards []uint8) {
	for shard := k.lane.number; shard < shardCount; shard += len(k.budgets.store.lanes) {
		shards = append(shards, uint8(shard))
	}
	return shards
}

// isNeeded reports whether the node has any budgets. A node that has none spares Redis its
// heartbeats on the marker.
func (k *keeper) isNeeded() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.at.epoch != 0 || !k.unreadySince.IsZero() || len(*k.budgets.tracked.Load()) > 0
}

// run does a round at each heartbeat until the store is closed, except while the lane is down.
func (k *keeper) run(stop context.Context) {
	for stop.Err() == nil {
		pause := beatEvery
		if k.lane.downError() != nil {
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
	if k.isReady() && k.lane.downError() == nil {
		leaving, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = k.heartbeat(leaving, false, k.budgets.file == nil) // otherwise its field is pruned
	}
}

// round sends a heartbeat, restores the copy if Redis has lost data, and scans a little. It reports
// whether the keeper is waiting for other nodes, so that the next round should come soon.
func (k *keeper) round(stop context.Context) (waits bool) {
	tracked := k.budgets.tracked.Load()
	isAlone := k.budgets.store.Health().Nodes == 1
	reply, err := k.heartbeat(stop, isAlone, false)
	for err == nil && reply.mustRestore {
		k.setReady(restoring)
		err = k.restore(stop, reply.epoch)
		if err == nil {
			reply, err = k.heartbeat(stop, isAlone, false)
		}
	}
	switch {
	case err != nil:
		// Detecting an outage is the lane's job. A keeper that is ready stays so, since the main
		// script checks the marker itself.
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

// call runs a maintenance script with the lane's marker and the node's name added. The call has a
// timeout, and is cancelled if the lane goes down.
func (k *keeper) call(ctx context.Context, c maintenanceCall) (rueidis.RedisMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, max(k.budgets.store.timeout, redisconn.StuckAfter))
	defer cancel()
	defer context.AfterFunc(k.lane.calls.Load(), cancel)()
	c.keys = append(c.keys, k.marker)
	c.arguments["node"] = k.budgets.node
	return k.budgets.store.run(ctx, c)
}

// firstHold returns how long a new node that finds no marker waits for other nodes to restore their
// copies. The node cannot tell a Redis that was never used from a Redis that has just lost its
// data.
func (k *keeper) firstHold() time.Duration {
	switch {
	case len(*k.budgets.tracked.Load()) == 0:
		return 0
	case k.sawOutage:
		return holdLife
	}
	return beatEvery * 3 / 2
}

// beatReply is what a round needs from the reply to a heartbeat.
type beatReply struct {
	epoch               int64
	mustRestore, isHeld bool
	// anotherIsAlone says that another node has yet to learn of this node. In an outage, that node
	// would spend all that is left of a budget.
	anotherIsAlone bool
}

// These are the positions of the numbers in the reply of beat.lua.
const (
	beatEpoch = iota
	beatStamp
	beatMustRestore
	beatHold
	beatRoster
	beatAnotherIsAlone
	beatSinceLoss
	beatReplySize
)

var errBadReply = errors.New("unreadable reply from a script")

// heartbeat runs beat.lua once, and updates the keeper's position unless the copy must be restored
// first. isAlone claims that this is the only node, and isLeaving removes the node from the roster.
func (k *keeper) heartbeat(ctx context.Context, isAlone, isLeaving bool) (beatReply, error) {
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
		// Wait only for nodes in the roster, since a node with no budgets has nothing to restore.
		"awaited":    min(b.store.Health().Nodes, int(b.roster.Load())),
		"hold":       holdLife.Microseconds(),
		"rosterLife": rosterLife.Microseconds(),
		"claimLife":  claimLife.Microseconds(),
	}})
	if err != nil {
		return beatReply{}, err
	}
	numbers, err := message.AsIntSlice()
	if err != nil || len(numbers) != beatReplySize {
		return beatReply{}, errBadReply
	}
	stamp := numbers[beatStamp]
	roster := numbers[beatRoster]
	reply := beatReply{
		epoch:          numbers[beatEpoch],
		mustRestore:    numbers[beatMustRestore] != 0,
		isHeld:         numbers[beatHold] != 0,
		anotherIsAlone: numbers[beatAnotherIsAlone] != 0,
	}
	if sinceLoss := numbers[beatSinceLoss]; sinceLoss != noLoss {
		b.noteLossTime(time.Now().Add(-time.Duration(sinceLoss) * time.Microsecond))
	}
	// Other nodes may have come and gone while this node was cut off.
	if away > beatLife || reply.mustRestore {
		k.exactTables.Store(nil)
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
