package redistier

import (
	"context"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
)

// neighbour is the counters' Redis. Two URLs can lead to one server, by another name or another
// database, so only the servers' own ids can show that it is not the caches' too.
type neighbour struct {
	// option is nil if the counters are not in Redis.
	option *rueidis.ClientOption
	client rueidis.Client
	// wasElsewhere is the last answer that was certain.
	wasElsewhere bool
}

// isElsewhere reports whether the caches and the counters are known to have no server in common.
// It is false until every server has told its id.
func (n *neighbour) isElsewhere(ctx context.Context, caches rueidis.Client) bool {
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
	theirs, allTheirs := askServers(ctx, n.client, "server")
	ours, allOurs := askServers(ctx, caches, "server")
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

func (n *neighbour) close() {
	if n.client != nil {
		n.client.Close()
	}
}
