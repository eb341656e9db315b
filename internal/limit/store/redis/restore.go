package redis

import (
	"context"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// restoredAtOnce is how many counters one call restores. That many hold Redis for about a
// millisecond.
const restoredAtOnce = 256

// epochEnded is the reply of the restore script if Redis has lost data again since the restore
// began.
const epochEnded = -1

// restore merges the node's copy of the lane's budgets into Redis, and then records that the node
// has restored into that epoch. If Redis loses data again meanwhile, it returns nil and records
// nothing. It blocks on Redis, and is safe to repeat after any error.
func (k *keeper) restore(ctx context.Context, epoch int64) error {
	copies := &k.budgets.copies
	var loss store.Loss
	for _, shard := range k.shards() {
		hashes, _ := copies.hashesIn(shard)
		for _, at := range hashes {
			counters := copies.takeForRestore(&at)
			for fields := range slices.Chunk(slices.Collect(maps.Keys(counters)), restoredAtOnce) {
				restored, err := k.restoreSome(ctx, epoch, at, fields, counters)
				if err != nil || restored == epochEnded {
					return err
				}
				loss.Copied += int64(len(fields))
				loss.Restored += restored
			}
		}
	}
	k.budgets.noteLoss(loss)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.at = position{epoch: epoch}
	k.missesHash = false
	return nil
}

// restoreSome runs restore.lua for some fields of one hash. It returns how many counters changed,
// or epochEnded.
func (k *keeper) restoreSome(
	ctx context.Context,
	epoch int64,
	at location,
	fields []field,
	counters map[field]usage,
) (int64, error) {
	namespace := k.budgets.store.namespace
	c := maintenanceCall{
		script: restoreScript(), keys: []string{at.name(namespace)}, fields: fields,
		rules: []terms{{rule: &algorithm.Rule{Kind: at.kind, Period: at.period}}},
	}
	if at.kind == algorithm.LogRecord {
		c.rules = []terms{
			{rule: new(logRecordRule())},
			{rule: &algorithm.Rule{Kind: algorithm.SlidingLog, Period: at.period}},
		}
		log := at
		log.kind = algorithm.SlidingLog
		for _, f := range fields {
			log.counter = f
			c.keys = append(c.keys, log.name(namespace))
		}
	}
	values := make([]any, len(fields))
	var newest int64
	for i, f := range fields {
		values[i] = counters[f].encode(at.kind)
		newest = max(newest, counters[f].stamp)
	}
	c.arguments = map[string]any{
		"epoch":        epoch,
		"copies":       values,
		"newest":       newest,
		"mayHaveEpoch": k.isFromFile,
		"hold":         holdLife.Microseconds(),
	}
	reply, err := k.call(ctx, c)
	if err != nil {
		return 0, err
	}
	return reply.AsInt64()
}
