package pace

import (
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
)

// A request to the engine picks the rate limit or the concurrency limit by its value for
// purposeAttribute.
const (
	purposeAttribute = "for"
	forPermit        = "permit"
	forTurn          = "turn"
)

const (
	// namePrefix starts the names of a queue's limits. It has a slash and a colon, which the name
	// of a user's own limit is unlikely to have.
	namePrefix = "weir/queue:"
	// permitHold is how long a permit lasts without a renewal, as when its worker has crashed.
	permitHold = 4 * time.Second
	// maxTurnWait is how far in the future a job's start time may be when the Pacer hands it out.
	maxTurnWait = 100 * time.Millisecond
)

// CheckRate converts a rate such as "2000/s" to jobs per second, and an empty rate to zero. It
// returns an error, in the form "cause; remedy", for a rate that a Pacer cannot keep.
func CheckRate(rate string) (perSecond float64, err error) {
	if rate == "" {
		return 0, nil
	}
	perSecond, err = policy.ParseRate(rate)
	if err != nil {
		return 0, err
	}
	if perSecond == 0 {
		return 0, errors.New("a rate of zero would deliver nothing; pause the queue instead")
	}
	if _, err := rateLimit("", rate); err != nil || perSecond < 1/(24*time.Hour).Seconds() {
		return 0, errors.New("the rate is too large, too small or too fine; write it like 2000/s")
	}
	return perSecond, nil
}

// buildPolicy returns a policy with the queue's concurrency limit and, unless rate is empty, its
// rate limit. The limits' names and algorithms name the counters, so they are a stored format.
func buildPolicy(queue, rate string, concurrency int) (*policy.Policy, error) {
	permits, err := policy.NewConcurrencyQuota(int64(concurrency), permitHold)
	if err != nil {
		return nil, err
	}
	limits := []policy.LimitSpec{{
		Name:  namePrefix + queue + ":permits",
		Match: map[string]string{purposeAttribute: forPermit},
		Quota: permits,
	}}
	if rate != "" {
		turns, err := rateLimit(queue, rate)
		if err != nil {
			return nil, err
		}
		limits = append(limits, turns)
	}
	return policy.Build(limits...)
}

// rateLimit describes the leaky bucket that spaces out the starts of the queue's jobs.
func rateLimit(queue, text string) (policy.LimitSpec, error) {
	rate, err := policy.NewRate(text)
	if err != nil {
		return policy.LimitSpec{}, err
	}
	// A leaky bucket keeps its next start time when its rate changes, and at a slow rate that time
	// may be an hour off. So each slow rate gets a counter of its own.
	if rate.PerSecond() < 1 {
		queue += fmt.Sprintf(":%.6g", rate.PerSecond())
	}
	quota, err := policy.NewLeakyBucketQuota(rate, maxTurns(rate.PerSecond()), maxTurnWait)
	return policy.LimitSpec{
		Name:  namePrefix + queue + ":rate",
		Match: map[string]string{purposeAttribute: forTurn},
		Quota: quota,
	}, err
}

// maxTurns returns how many turns (start times for jobs) one call may take. A batch takes a turn
// for each of its jobs, however slow the rate, so this is nearly all that a bucket can count: 49
// years' worth.
func maxTurns(perSecond float64) int64 {
	const longest = 49 * 365 * 24 * time.Hour
	return int64(max(min(perSecond*longest.Seconds(), algorithm.MaxAmount), 1))
}
