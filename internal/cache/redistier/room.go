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
	// On a server that may hold counters, the caches take at most this share of its maxmemory.
	shareOfMaxmemory = 0.1
	// They give up all of it as the server's use nears these shares of its maxmemory or, with none
	// set, of the machine's memory. The limiter trims counters only from 0.85 and 0.5.
	fullOfMaxmemory = 0.75
	fullOfMachine   = 0.4
	// roomWithoutMaxmemory is small, since the machine's memory says nothing of a container's.
	roomWithoutMaxmemory = 64 << 20
	// roomWithoutInfo is for a server that will not tell its memory.
	roomWithoutInfo = 8 << 20
	// unbounded is the room on a server that is the caches' alone, and that bounds them itself.
	unbounded = math.MaxInt64

	surveyEvery   = 500 * time.Millisecond
	surveyTimeout = time.Second
	// trustReadingFor is how long a server that has stopped answering still bounds the room.
	trustReadingFor = 10 * time.Second
)

// memory is what a server says of itself. It is all zero if the server will not say.
type memory struct{ used, maxmemory, machine int64 }

// room is what the caches may have in Redis, in bytes.
type room struct {
	// values bounds all the namespace's values together.
	values int64
	// spare is how much more Redis may hold before the caches must be gone.
	spare int64
}

// room is what a server in this state leaves the caches.
func (m memory) room(isDedicated bool) room {
	below := func(share float64, whole, most int64) room {
		spare := max(int64(share*float64(whole))-m.used, 0)
		// The values are a part of what is used. Offering half of the rest lets their size settle,
		// where offering all of it would make it swing.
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

// info has the fields of one section of a server's INFO.
type info map[string]string

func (i info) number(name string) int64 {
	n, _ := strconv.ParseInt(i[name], 10, 64) // one that is missing is not known
	return n
}

// askServers gives that section of each server that answers, by address. It is empty for a server
// that refuses the command. all reports whether every server answered.
func askServers(ctx context.Context, client rueidis.Client, section string) (answers map[string]info, all bool) {
	ctx, cancel := context.WithTimeout(ctx, surveyTimeout)
	defer cancel()
	servers := client.Nodes()
	answers = map[string]info{}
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
			answers[address] = fields
		})
	}
	asking.Wait()
	return answers, len(answers) == len(servers)
}

// keepSurveying sets the link's room by the server that has the least, since on a Cluster all the
// variants of one key are on one server. It evicts whatever no longer fits.
func (t *Tier) keepSurveying(ctx context.Context, l *link) {
	type reading struct {
		memory
		at time.Time
	}
	readings := map[string]reading{}
	announce := sync.OnceFunc(func() { close(l.surveyed) })
	neighbour := neighbour{option: t.counters}
	defer neighbour.close()
	for ; ctx.Err() == nil; _ = sleep.For(ctx, surveyEvery) {
		isDedicated := t.Dedicated && neighbour.isElsewhere(ctx, l.Client)
		answers, _ := askServers(ctx, l.Client, "memory")
		if len(answers) == 0 {
			continue
		}
		for address, i := range answers {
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
		l.room.Store(&least)
		announce()
		if least.values != unbounded {
			t.shrinkTo(ctx, least.values)
		}
	}
}

// awaitRoom gives the room that there is now. On a new link it waits for the first survey.
func (t *Tier) awaitRoom(ctx context.Context) (room, error) {
	l := t.link.Load()
	if l == nil {
		return room{}, errDown
	}
	if known := l.room.Load(); known != nil {
		return *known, nil
	}
	ctx, cancel := context.WithTimeout(ctx, t.Timeout)
	defer cancel()
	select {
	case <-l.surveyed:
		return *l.room.Load(), nil
	case <-ctx.Done():
		return room{}, ctx.Err()
	}
}

// isFull reports whether Redis is known to have no room for caches.
func (t *Tier) isFull() bool {
	l := t.link.Load()
	if l == nil {
		return false
	}
	known := l.room.Load()
	return known != nil && known.values == 0
}
