package engine

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// Redis merges the same steps of one batch, which must change no answer.
func TestRedisAnswersBatchesAsMemoryDoes(t *testing.T) {
	t.Parallel()
	rigs := [2]*rig{newRig(t, nil), newRig(t, testenv.StartRedis(t))}
	random := rand.New(rand.NewPCG(7, 8))
	for _, limit := range []string{
		"rate: 170/30s", "rate: 7/3s, burst: 500", "rate: 90.5/s", "rate: 0/s", "rate: 33/s, algorithm: leaky_bucket",
		"rate: 90/s, algorithm: fixed_window", "rate: 90/s, algorithm: sliding_log", "rate: 90/s, algorithm: sliding_window",
	} {
		for round := range 40 {
			var requests []Request
			for range 6 {
				request := Request{Attributes: []string{"k", fmt.Sprint(random.IntN(2))}, Costs: cost("requests", random.Int64N(4)), Peek: random.IntN(6) == 0}
				for range 1 + random.IntN(30) {
					requests = append(requests, request)
				}
			}
			pause := time.Duration(random.IntN(3e6)) * time.Microsecond
			var answers [2]string
			for i, r := range rigs {
				r.publish("{name: a, per: k, " + limit + "}")
				r.pass(pause)
				for _, call := range r.decideEach(requests) {
					d := call.Decision
					answers[i] += fmt.Sprintln(d.Reason, d.RetryAfter, d.Delay, d.Deciding.Remaining, d.Deciding.ResetAfter)
				}
			}
			if answers[0] != answers[1] {
				t.Fatalf("%s, round %d: memory gives\n%s\nand Redis\n%s", limit, round, answers[0], answers[1])
			}
		}
	}
}
