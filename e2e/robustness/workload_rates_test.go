package robustness

import (
	"context"
	"slices"
	"time"

	descriptors "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// hourly uses up slow buckets, whose emergency shares and waits are then easy to count. It keeps
// returning to earlier keys.
func hourly(d *driver) {
	var keys []string
	for turn := 0; d.sleep(40 * time.Millisecond); turn++ {
		if turn%80 == 0 {
			keys = append(keys, d.newKey("hourly"))
		}
		key := keys[max(len(keys)-pick(d.Rand, 1, 1, 2), 0)]
		via := d.anyNode()
		d.start(func() { via.check("hourly", key) })
	}
}

// flood asks for five times the rate of one key, evenly over the nodes.
func flood(d *driver) {
	key := d.newKey("flood")
	for turn := 0; d.sleep(20 * time.Millisecond); turn++ {
		d.start(func() { d.fleet.nodes[turn%len(d.fleet.nodes)].check("flooded", key) })
	}
}

// quotas fills a counter of each algorithm in turn, over HTTP and over Envoy's protocol.
func quotas(d *driver) {
	var clients []rls.RateLimitServiceClient
	for _, n := range d.fleet.nodes {
		conn, err := grpc.NewClient(n.grpc, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
		if err != nil {
			d.fleet.t.Error(err)
			return
		}
		defer conn.Close()
		clients = append(clients, rls.NewRateLimitServiceClient(conn))
	}
	algorithms := slices.DeleteFunc(slices.Clone(limits), func(l limit) bool { return l.Kind != history.Quota })
	for d.ctx.Err() == nil {
		name := pick(d.Rand, algorithms...).name
		key := d.newKey(name)
		for turn := 0; turn < 4 && d.sleep(200*time.Millisecond); turn++ {
			for range 3 {
				via := d.anyNode()
				// Envoy's protocol would wait out a leaky bucket's turn.
				if d.IntN(2) == 0 || name == "leaky" {
					d.start(func() { via.check(name, key) })
				} else {
					d.start(func() { via.checkAsEnvoy(d.ctx, clients[via.index], name, key) })
				}
			}
		}
	}
}

const overGRPC = "over gRPC"

// checkAsEnvoy records a check with its verdict alone.
func (n *node) checkAsEnvoy(ctx context.Context, client rls.RateLimitServiceClient, limit, key string) {
	call := history.Call{Op: history.Check, Node: n.index, Limit: limit, Key: key, Cost: 1, Detail: overGRPC}
	entries := []*descriptors.RateLimitDescriptor_Entry{{Key: "limit", Value: limit}, {Key: "key", Value: key}}
	call.Start = n.fleet.recorder.now()
	answer, _ := client.ShouldRateLimit(ctx, &rls.RateLimitRequest{Domain: "robustness", Descriptors: []*descriptors.RateLimitDescriptor{{Entries: entries}}})
	// An error, a denial and a store that is down look alike here.
	call.Outcome = history.Unknown
	if answer.GetOverallCode() == rls.RateLimitResponse_OK {
		call.Outcome = history.OK
	}
	n.fleet.recorder.addCall(&call)
}

// permits competes for a key's permits, and frees each through any node.
func permits(d *driver) {
	for d.ctx.Err() == nil {
		key := d.newKey("permits")
		for turn := 0; turn < 20 && d.sleep(100*time.Millisecond); turn++ {
			via := d.anyNode()
			finisher := d.anyNode()
			d.start(func() {
				if check := via.check("permits", key); check.ticket != "" {
					d.sleep(350 * time.Millisecond)
					finisher.finish(check, 0)
				}
			})
		}
	}
}
