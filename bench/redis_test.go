package bench

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/go-redis/redis_rate/v10"
	goredis "github.com/redis/go-redis/v9"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

const callers = 256

func redisRate(b *testing.B, server *testenv.Redis, keys keySet) contender {
	client := goredis.NewClient(&goredis.Options{Addr: server.Address})
	b.Cleanup(func() { _ = client.Close() })
	limiter, ctx := redis_rate.NewLimiter(client), b.Context()
	limit := redis_rate.Limit{Rate: keys.allowance, Burst: keys.allowance, Period: year}
	return func(_, n int) bool {
		result, err := limiter.Allow(ctx, keys.at(n), limit)
		return err == nil && result.Allowed == 1
	}
}

func BenchmarkRedis(b *testing.B) {
	for _, c := range []struct{ keys, callers int }{{manyKeys, callers}, {1, callers}, {manyKeys, 1}} {
		b.Run(fmt.Sprintf("keys=%d,callers=%d", c.keys, c.callers), func(b *testing.B) {
			server, keys, start := testenv.StartRedis(b), newKeySet(c.keys).shuffled(), time.Now()
			limiter := newLimiter(b, keys.policy(), weir.Config{Store: server.URL()})
			contest(b, c.callers, offeredTo(c.callers),
				entrant{name: "weir", decide: keys.asking(b, limiter), server: os.Getpid(), redis: []int{server.Pid()}, audit: func(calls int64) { keys.audit(b, limiter, calls, start) }},
				entrant{name: "redis_rate", isPeer: true, decide: redisRate(b, server, keys), server: os.Getpid(), redis: []int{server.Pid()}})
		})
	}
}
