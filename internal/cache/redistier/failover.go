package redistier

import (
	"context"

	"github.com/weirhq/weir/internal/base/sleep"
)

// announceRevert tells the caches that Redis may have lost its latest writes.
func (t *Tier) announceRevert() {
	for _, p := range t.partsNamed("") {
		p.listener.Reverted()
	}
}

// watchShards finds a failover or a restart of a Cluster's shard, which need not break the link.
// Either gives the shard a replication id that it did not have before.
func (t *Tier) watchShards(ctx context.Context, l *link) {
	ids := map[string]string{}
	for ; ctx.Err() == nil; _ = sleep.For(ctx, surveyEvery) {
		answers, _ := askServers(ctx, l.Client, "replication")
		hasChanged := false
		for address, i := range answers {
			was, isKnown := ids[address]
			ids[address] = i["master_replid"]
			hasChanged = hasChanged || isKnown && i["role"] == "master" && was != ids[address]
		}
		if hasChanged {
			t.announceRevert()
		}
	}
}
