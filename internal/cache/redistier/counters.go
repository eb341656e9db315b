package redistier

import (
	"context"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
)

// countersRedis is the Redis that holds the limiter's counters. Two URLs can lead to one server,
// through another host name or database, so only the servers' run ids can prove that it is not also
// the caches' Redis.
type countersRedis struct {
	// option is nil if the counters are not in Redis.
	option *rueidis.ClientOption
	client rueidis.Client
	// wasElsewhere is true if the counters were last proved to be on other servers than the caches.
	wasElsewhere bool
}

// isElsewhere reports whether the caches and the counters are known to have no server in common. It
// queries both, and returns false until every server has reported its id.
func (n *countersRedis) isElsewhere(ctx context.Context, caches rueidis.Client) bool {
	if n.option == nil {
		return true
	}
	if n.client == nil {
		client, err := redisconn.Dial(*n.option)
		if err != nil {
			return false
		}
		n.client = client
	}
	theirs, allTheirs := queryInfo(ctx, n.client, "server")
	ours, allOurs := queryInfo(ctx, caches, "server")
	for _, their := range theirs {
		for _, our := range ours {
			if their["run_id"] == "" || our["run_id"] == "" || their["run_id"] == our["run_id"] {
				n.wasElsewhere = false
				return false
			}
		}
	}
	n.wasElsewhere = n.wasElsewhere || allTheirs && allOurs
	return n.wasElsewhere
}

func (n *countersRedis) close() {
	if n.client != nil {
		n.client.Close()
	}
}
