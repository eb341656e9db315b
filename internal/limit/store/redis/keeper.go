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
	// holdLife is how long Redis refuses charges to budgets after it has lost data, while it waits
	// for a node that has not restored its copy.
	holdLife = 2 * time.Second
	// heldPause is the interval between heartbeats while this node waits for other nodes to restore
	// their copies, or to notice that it has started.
	heldPause = 20 * time.Millisecond
	// rosterLife is how long a node with a data dir is still counted among the nodes that may
	// decide on budgets, after it has stopped.
	rosterLife = time.Hour
	// claimLife is how long Redis keeps a node's claim to be the only node, and so how long it can
	// keep a new node waiting.
	claimLife = time.Second
)

// refusal is the reason why budgets cannot be charged or read just now. The scripts return its
// numbers.
type refusal int64

const (
	// restoring says that this node is restoring its copy of the budgets, or is waiting for other
	// nodes to restore theirs. No script returns it.
	restoring refusal = 0
	// notCurrent says that Redis may have lost data since this node's last heartbeat, or is still
	// waiting for the nodes to restore their copies.
	notCurrent refusal = 1
	// hashMissing says that a hash of budgets is gone although Redis shows no other sign of lost
	// data, as after an eviction.
	hashMissing refusal = 2
)

// noLoss takes the place of the time since a loss in a heartbeat's reply, if there was no loss.
const noLoss = -1

func (refusal) Error() string { return "Redis has lost data, and its budgets are being restored" }

// position is how far this node has followed one lane's changes to budgets. If Redis is behind the
// position, it has lost data. epoch.lua has the details.
type position struct {
	// epoch identifies the period, between two losses of Redis's data, into which the node's copy
	// has been restored. It is 0 before the first heartbeat.
	epoch int64
	// seen is the latest stamp (the logical time of a change) that Redis has returned to the node.
	seen int64
}

// keeper looks after the budgets of one lane. While the node has budgets, the keeper sends
// heartbeats to the lane's marker (a Redis key that reveals a loss of data), restores the node's
// copy of the budgets after a loss, and keeps that copy up to date.
type keeper struct {
	budgets *budgets
	lane    *lane
	marker  string
	woken   chan struct{}
	// ready says that the script is expected to accept charges to budgets.
	ready atomic.Bool
	// settled is the value of budgets.tracked at the last heartbeat after which budgets could be
	// charged, and no other node still claimed to be the only node. Track waits for it.
	settled atomic.Pointer[map[string]store.Counted]
	// exactTables lists the tables whose copy on this node equals what Redis has, because they were
	// scanned in full while no other node was running.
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
	// isFromFile says that k.at was read from the data dir, and no heartbeat has confirmed it. The
	// saved copy may then have counters from after Redis's latest loss of data. Redis already has
	// those, and restoring them would count them twice.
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

// hasSettled reports whether, since those tables were tracked, a heartbeat has found that budgets
// can be charged and that no other node claims to be the only node.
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

// recordStamp remembers the latest stamp (the logical time of a change to a budget) that Redis has
// returned. It ignores a stamp from before Redis last lost data.
func (k *keeper) recordStamp(stamp int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if stamp >= k.at.epoch {
		k.at.seen = max(k.at.seen, stamp)
	}
}

// wake makes the keeper send its next heartbeat at once. It does not block.
func (k *keeper) wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

// refused is called when a script refuses a call that has budgets. epoch is the epoch that the call
// named. refused makes further charges to budgets wait, and asks for a heartbeat at once.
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
// The timeout, patience, runs from the first step that had to wait, so once it has passed, later
// steps fail at once.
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

// isNeeded reports whether the node has any budgets. A node that has none sends no heartbeats for
// budgets.
func (k *keeper) isNeeded() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.at.epoch != 0 || !k.unreadySince.IsZero() || len(*k.budgets.tracked.Load()) > 0
}

// run calls round at each heartbeat interval until the store is closed, except while the lane is
// down.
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
	// A node without a data dir never comes back, so Redis need not keep counting it.
	if k.isReady() && k.lane.downError() == nil {
		leaving, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, _ = k.heartbeat(leaving, false, k.budgets.file == nil) // otherwise its field is pruned
	}
}

// round sends a heartbeat, restores the copy if Redis has lost data, and reads some of Redis's
// counters into the copy. It reports whether the keeper is waiting for other nodes, so that the
// next round should come soon.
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

// call runs a maintenance script with the key k.marker and the node's name added. It blocks until
// Redis replies. The call has a timeout, and is cancelled if the lane goes down.
func (k *keeper) call(ctx context.Context, c maintenanceCall) (rueidis.RedisMessage, error) {
	ctx, cancel := context.WithTimeout(ctx, max(k.budgets.store.timeout, redisconn.StuckAfter))
	defer cancel()
	defer context.AfterFunc(k.lane.calls.Load(), cancel)()
	c.keys = append(c.keys, k.marker)
	c.arguments["node"] = k.budgets.node
	return k.budgets.store.run(ctx, c)
}

// firstHold returns how long a new node that finds Redis empty waits for other nodes to restore
// their copies. The node cannot tell a Redis that was never used from a Redis that has just lost
// its data.
func (k *keeper) firstHold() time.Duration {
	switch {
	case len(*k.budgets.tracked.Load()) == 0:
		return 0
	case k.sawOutage:
		return holdLife
	}
	return beatEvery * 3 / 2
}

// beatReply is what keeper.round needs from the reply to a heartbeat.
type beatReply struct {
	epoch               int64
	mustRestore, isHeld bool
	// anotherIsAlone says that another node still believes that it is the only node. In an outage,
	// that node would spend all that is left of a budget.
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

// heartbeat runs beat.lua once, and blocks until Redis replies. It updates k.at unless the node
// must first restore its copy. isAlone claims that this is the only node, and isLeaving removes the
// node from Redis's list of nodes.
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
		// Wait only for the nodes that send these heartbeats, since a node with no budgets has
		// nothing to restore.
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
