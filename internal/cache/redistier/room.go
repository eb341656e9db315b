package redistier

import (
	"context"
	"math"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/sleep"
)

const (
	// shareOfMaxmemory is the largest fraction of maxmemory that the caches take on a server that
	// may also hold counters.
	shareOfMaxmemory = 0.1
	// The caches shrink to nothing as a server's memory use nears fullOfMaxmemory of its maxmemory
	// or, if none is set, fullOfMachine of the machine's memory. That is before the limiter starts
	// to trim counters, at 0.85 and 0.5.
	fullOfMaxmemory = 0.75
	fullOfMachine   = 0.4
	// roomWithoutMaxmemory is the most bytes that the caches may use on a server without maxmemory.
	// It is small because the machine's memory says nothing about a container's limit.
	roomWithoutMaxmemory = 64 << 20
	// roomWithoutInfo is how many bytes the caches may use on a server that refuses to report its
	// memory.
	roomWithoutInfo = 8 << 20
	// unbounded is the caches' memory allowance on a dedicated server, which enforces its own
	// limit.
	unbounded = math.MaxInt64

	surveyEvery   = 500 * time.Millisecond
	surveyTimeout = time.Second
	// trustReadingFor is how long the last memory report of a server that has stopped replying
	// still limits the caches' size.
	trustReadingFor = 10 * time.Second
)

// memory is what a server reports about its memory, in bytes. It is all zero if the server refuses
// to report.
type memory struct{ used, maxmemory, machine int64 }

// room is how much memory the caches may use in Redis, in bytes.
type room struct {
	// values bounds the total size of the namespace's cached values.
	values int64
	// spare is how much more Redis may hold before the caches must have shrunk to nothing.
	spare int64
}

// room returns how much memory the caches may use on a server that reports m.
func (m memory) room(isDedicated bool) room {
	below := func(share float64, whole, most int64) room {
		spare := max(int64(share*float64(whole))-m.used, 0)
		// The values count toward m.used themselves. Offering them half of the spare memory lets
		// their total size settle, whereas offering all of it would make the size oscillate.
		return room{values: min(spare/2, most), spare: spare}
	}
	switch {
	case isDedicated && (m.maxmemory > 0 || m.machine == 0):
		return room{values: unbounded, spare: unbounded}
	case isDedicated:
		return below(fullOfMachine, m.machine, unbounded)
	case m.maxmemory > 0:
		return below(fullOfMaxmemory, m.maxmemory, int64(shareOfMaxmemory*float64(m.maxmemory)))
	case m.machine > 0:
		return below(fullOfMachine, m.machine, roomWithoutMaxmemory)
	case m.used > 0:
		return room{values: roomWithoutMaxmemory, spare: unbounded}
	}
	return room{values: roomWithoutInfo, spare: unbounded}
}

// info holds the fields of one section of a server's INFO.
type info map[string]string

func (i info) number(name string) int64 {
	n, _ := strconv.ParseInt(i[name], 10, 64) // a missing field reads as 0, which means unknown
	return n
}

// queryInfo asks every server for one section of INFO, and returns the replies by address. The
// reply is empty for a server that refuses the command. all reports whether every server replied.
func queryInfo(ctx context.Context, client rueidis.Client, section string) (replies map[string]info, all bool) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	servers := client.Nodes()
	replies = map[string]info{}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for address, server := range servers {
		asking.Go(func() {
			text, err := server.Do(ctx, server.B().Info().Section(section).Build()).ToString()
			if err != nil && redisconn.Misconfiguration(err) == nil {
				return
			}
			fields := info{}
			for line := range strings.Lines(text) {
				name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
				fields[name] = value
			}
			mu.Lock()
			defer mu.Unlock()
			replies[address] = fields
		})
	}
	asking.Wait()
	return replies, len(replies) == len(servers)
}

// surveyLoop measures the servers' memory until ctx ends, updates the connection's room, and evicts
// whatever no longer fits. The server with the least room decides, since on a Cluster all variants
// of one key are stored on the same server.
func (t *Tier) surveyLoop(ctx context.Context, conn *connection) {
	type reading struct {
		memory
		at time.Time
	}
	readings := map[string]reading{}
	announce := sync.OnceFunc(func() { close(conn.surveyed) })
	counters := countersRedis{option: t.counters}
	defer counters.close()
	for ; ctx.Err() == nil; _ = sleep.For(ctx, surveyEvery) {
		isDedicated := t.Dedicated && counters.isElsewhere(ctx, conn.Client)
		replies, _ := queryInfo(ctx, conn.Client, "memory")
		if len(replies) == 0 {
			continue
		}
		for address, i := range replies {
			readings[address] = reading{
				memory{i.number("used_memory"), i.number("maxmemory"), i.number("total_system_memory")},
				time.Now(),
			}
		}
		least := room{values: unbounded, spare: unbounded}
		for address, r := range readings {
			if time.Since(r.at) > trustReadingFor {
				delete(readings, address)
				continue
			}
			offered := r.room(isDedicated)
			least = room{values: min(least.values, offered.values), spare: min(least.spare, offered.spare)}
		}
		conn.room.Store(&least)
		announce()
		if least.values != unbounded {
			t.shrinkTo(ctx, least.values)
		}
	}
}

// awaitRoom returns how much memory the caches may use in Redis. On a new connection it blocks
// until that has first been measured, for up to the timeout.
func (t *Tier) awaitRoom(ctx context.Context) (room, error) {
	conn := t.conn.Load()
	if conn == nil {
		return room{}, errDown
	}
	if known := conn.room.Load(); known != nil {
		return *known, nil
	}
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	select {
	case <-conn.surveyed:
		return *conn.room.Load(), nil
	case <-ctx.Done():
		return room{}, ctx.Err()
	}
}

// isFull reports whether Redis is known to have no room for caches.
func (t *Tier) isFull() bool {
	conn := t.conn.Load()
	if conn == nil {
		return false
	}
	known := conn.room.Load()
	return known != nil && known.values == 0
}
