package redistier

import (
	"context"

	"github.com/weirhq/weir/internal/base/sleep"
)

// announceRevert tells every cache that Redis may have lost its latest writes.
func (t *Tier) announceRevert() {
	for _, r := range t.remotesNamed("") {
		r.listener.Reverted()
	}
}

// watchShards tells every cache that writes may have been lost when a shard of a Cluster fails over
// or restarts, which need not break the connection. Either event gives the shard a new replication
// id. It runs until ctx ends.
func (t *Tier) watchShards(ctx context.Context, conn *connection) {
	ids := map[string]string{}
	for ; ctx.Err() == nil; _ = sleep.For(ctx, surveyEvery) {
		replies, _ := queryInfo(ctx, conn.Client, "replication")
		hasChanged := false
		for address, i := range replies {
			was, isKnown := ids[address]
			ids[address] = i["master_replid"]
			hasChanged = hasChanged || isKnown && i["role"] == "master" && was != ids[address]
		}
		if hasChanged {
			t.announceRevert()
		}
	}
}
