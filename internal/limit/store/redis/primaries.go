package redis

import (
	"context"
	"net"
	"strconv"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/sleep"
)

// On a Cluster, the keys that a script call declares must share a slot, so such a call holds one
// lane. A wide call holds many lanes of one primary: it declares no key, and goes straight to that
// primary. That is exact because of what Redis and Valkey do in scriptVerifyClusterState. They check
// each command of a script as they would a client's, and fail it unless the slot is theirs and, if
// the slot is migrating, the key has not left. A wide call never follows an ASK redirection, which
// would loosen that check. It reads all its keys before it writes, and deletes none. So it either
// runs in full or charges nothing, and in that case each of its lanes gets a call of its own. Replicas,
// the AOF and atomic slot migration get the script's writes, and find the slot of each by its key.
//
// A server takes wide calls only once it has shown that it makes that check.

// slots has the Cluster slot of each lane's tag.
var slots = func() (slots [shardCount]int64) {
	for lane := range slots {
		slots[lane] = slotOf(tags[3*lane:][:3])
	}
	return slots
}()

// slotOf returns the Cluster slot of a tag, which is its CRC-16/XMODEM modulo the number of slots.
func slotOf(tag string) int64 {
	var crc uint16
	for _, c := range []byte(tag) {
		crc ^= uint16(c) << 8
		for range 8 {
			crc = crc<<1 ^ 0x1021*(crc>>15)
		}
	}
	return int64(crc % 16384)
}

// primary is a server of a Cluster that takes wide calls. It never changes.
type primary struct {
	address string
	// client reaches only this server, through a connection of the client cluster. That client replaces
	// the connection if redirections lead back to it, and closes the old one five seconds later.
	client, cluster rueidis.Client
	lanes           laneSet
}

// followPrimaries gives the lanes of each primary one route, and keeps that up to date until the
// store is closed. A lane whose primary is not known keeps the route that it has.
func (s *Store) followPrimaries(stop context.Context) {
	for {
		s.updateRoutes(stop)
		if sleep.For(stop, redisconn.RefreshEvery) != nil {
			return
		}
	}
}

// updateRoutes is one round of followPrimaries. It blocks for up to redisconn.RefreshEvery.
func (s *Store) updateRoutes(ctx context.Context) {
	client := s.connection.current.Load()
	if client == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, redisconn.RefreshEvery)
	defer cancel()
	for address, lanes := range lanesByPrimary(ctx, *client) {
		s.shareRoute(ctx, &primary{address: address, cluster: *client, lanes: lanes})
	}
	var inUse laneSet
	for _, l := range s.lanes {
		inUse.add(l.route.Load().number)
		l.isMigrating.Store(false)
	}
	for number := range (^inUse).all {
		s.routes[number].retire()
	}
}

// lanesByPrimary asks one of the Cluster's servers for the lanes of each primary, by its address. It
// returns none if that fails. Behind a proxy that lists no slots, all lanes have one address.
func lanesByPrimary(ctx context.Context, client rueidis.Client) map[string]laneSet {
	if client.Mode() != rueidis.ClientModeCluster {
		return map[string]laneSet{"": 1<<shardCount - 1}
	}
	byAddress := map[string]laneSet{}
	ranges, _ := client.Do(ctx, client.B().ClusterSlots().Build()).ToArray()
	for i := range ranges {
		// A range is its first and last slots, and then its primary's host and port.
		items, _ := ranges[i].ToArray()
		if len(items) < 3 {
			continue
		}
		server, _ := items[2].ToArray()
		if len(server) < 2 {
			continue
		}
		first, _ := items[0].AsInt64()
		last, _ := items[1].AsInt64()
		host, _ := server[0].ToString()
		port, _ := server[1].AsInt64()
		address := net.JoinHostPort(host, strconv.FormatInt(port, 10))
		for lane, slot := range slots {
			if first <= slot && slot <= last {
				byAddress[address] |= 1 << lane
			}
		}
	}
	return byAddress
}

// shareRoute gives the primary's lanes the route of the first of them, and lets that route make wide
// calls if the primary passes the test. It may block until ctx ends.
func (s *Store) shareRoute(ctx context.Context, p *primary) {
	r := s.routes[p.lanes.first()]
	for lane := range p.lanes.all {
		s.lanes[lane].route.Store(r)
	}
	r.makeRoomFor(p.lanes.count())
	p.client = p.cluster.Nodes()[p.address]
	known := r.primary.Load()
	isKnown := known != nil && known.address == p.address && known.cluster == p.cluster && known.lanes == p.lanes
	if isKnown && p.client != nil {
		r.primary.CompareAndSwap(known, p) // p.client may be newer
		return
	}
	r.primary.Store(nil)
	if p.client != nil && s.checksKeys(ctx, p) {
		r.primary.Store(p)
	}
}

// checksKeys reports whether the primary lets a script read undeclared keys of its own lanes, and
// refuses a key of another server's lane. A primary that has every lane cannot show that.
func (s *Store) checksKeys(ctx context.Context, p *primary) bool {
	if !p.lanes.hasSeveral() || ^p.lanes == 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, max(s.timeout, 100*time.Millisecond))
	defer cancel()
	keys := []string{markerName(s.namespace, (^p.lanes).first())}
	for lane := range p.lanes.all {
		keys = append(keys, markerName(s.namespace, lane))
	}
	passed, _ := localityScript().run(ctx, p.client, nil, keys).AsBool()
	return passed
}
