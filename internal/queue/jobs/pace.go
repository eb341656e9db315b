package jobs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// A worker keeps a permit for one or two of permitTurn, so that most jobs need no call for one.
	// It then leaves the place to other workers for permitRest, which ask every askEvery.
	permitTurn = time.Second
	permitRest = 25 * time.Millisecond
	askEvery   = 10 * time.Millisecond
)

// CheckRate gives a rate for a second, and 0 for an empty one.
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
	if _, err := pacePolicy("", rate, 1); err != nil || perSecond < 1/(24*time.Hour).Seconds() {
		return 0, errors.New("the rate is too large, too small or too fine; write it like 2000/s")
	}
	return perSecond, nil
}

// pacePolicy has names with a slash and a colon, which a user's limit is unlikely to have.
func pacePolicy(name, rate string, concurrency int) (*policy.Policy, error) {
	text := fmt.Sprintf(
		"baseline: none\nlimits:\n- {name: %q, match: {for: permit}, concurrency: %d, hold: 4s}\n",
		"weir/queue:"+name+":permits",
		concurrency,
	)
	if rate != "" {
		// A bucket keeps its next turn through a change of rate, and a slow one's may be an hour off.
		perSecond, _ := policy.ParseRate(rate)
		if perSecond < 1 {
			name += fmt.Sprintf(":%.6g", perSecond)
		}
		text += fmt.Sprintf(
			"- {name: %q, match: {for: turn}, rate: %s, algorithm: leaky_bucket, max_wait: 100ms, burst: %d}\n",
			"weir/queue:"+name+":rate",
			strconv.Quote(rate),
			mostTurns(perSecond),
		)
	}
	return policy.Parse([]byte(text))
}

// mostTurns is how many turns one call may take. A batch takes a turn for each of its jobs,
// however slow the rate, so this is nearly all that a bucket can count: 49 years' worth.
func mostTurns(perSecond float64) int64 {
	const longest = 49 * 365 * 24 * time.Hour
	return int64(max(min(perSecond*longest.Seconds(), algorithm.MaxAmount), 1))
}

// pacer holds a fleet to one rate and one concurrency. A job has a permit from before its turn until
// its answer, so however late jobs arrive, any span sees at most its rate and the concurrency.
type pacer struct {
	engine *engine.Engine
	// interval is the time between two turns, and zero without a rate.
	interval time.Duration
	most     int32
	held     atomic.Int32
	free     chan *permit
	ending   sync.WaitGroup
	// nextAsk is the dispatcher's.
	nextAsk time.Time
}

type permit struct {
	until time.Time
	end   func(status int)
}

func newPacer(name string, o *WorkOptions, counters store.Store) (*pacer, error) {
	perSecond, err := CheckRate(o.Rate)
	if err != nil {
		return nil, err
	}
	limits, err := pacePolicy(name, o.Rate, o.Concurrency)
	if err != nil {
		return nil, err
	}
	p := &pacer{most: int32(o.Concurrency), free: make(chan *permit, o.Concurrency)}
	if perSecond > 0 {
		p.interval = time.Duration(float64(time.Second)/perSecond) + 1
	}
	p.engine = engine.New(engine.Options{
		Store: counters, Policy: limits, IsGuest: true,
		Fleet: engine.Fleet{Nodes: o.Nodes, MaxKeys: 2*o.Concurrency + 1000},
	})
	return p, nil
}

// decide gives the time until the turn, or else until it is worth asking again.
func (p *pacer) decide(
	ctx context.Context,
	what string,
	count int,
	admitted func(*engine.Decision),
) (retryAfter time.Duration) {
	c := p.engine.NewCall()
	defer p.engine.Recycle(c)
	c.Attributes = append(c.Attributes, "for", what)
	c.Costs = append(c.Costs, amount.Cost{Unit: amount.Requests, Amount: amount.Decimal{Digits: int64(count)}})
	if err := p.engine.Decide(ctx, c); err != nil || !c.Decision.Allowed {
		return max(c.Decision.RetryAfter, askEvery)
	}
	admitted(&c.Decision)
	return 0
}

// reserve takes that many turns, and gives the time of the first. It gives a zero time if it is too far off.
func (p *pacer) reserve(ctx context.Context, count int) (first time.Time, retryAfter time.Duration) {
	if p.interval == 0 {
		return time.Now(), 0
	}
	retryAfter = p.decide(ctx, "turn", count, func(d *engine.Decision) { first = time.Now().Add(d.Delay) })
	return first, retryAfter
}

// tryPermit gives nil if there is none to be had now.
func (p *pacer) tryPermit(ctx context.Context) (got *permit) {
	select {
	case got = <-p.free:
		return got
	default:
	}
	if p.held.Load() >= p.most || time.Now().Before(p.nextAsk) {
		return nil
	}
	// A call that was cut short could leave a permit that no one frees.
	p.decide(context.WithoutCancel(ctx), "permit", 1, func(d *engine.Decision) {
		p.held.Add(1)
		got = &permit{
			time.Now().Add(permitTurn + rand.N(permitTurn)),
			keepalive.Alive(context.Background(), keepalive.Of(p.engine, d)),
		}
	})
	if got == nil {
		p.nextAsk = time.Now().Add(askEvery)
	}
	return got
}

// awaitPermit gives nil after a short time.
func (p *pacer) awaitPermit(ctx context.Context) *permit {
	if got := p.tryPermit(ctx); got != nil {
		return got
	}
	select {
	case got := <-p.free:
		return got
	case <-time.After(askEvery):
		return nil
	}
}

func (p *pacer) release(x *permit) {
	if time.Now().Before(x.until) {
		p.free <- x
	} else {
		p.giveUp(x, permitRest)
	}
}

func (p *pacer) giveUp(x *permit, rest time.Duration) {
	p.ending.Go(func() {
		x.end(0)
		time.Sleep(rest)
		p.held.Add(-1)
	})
}

// trim gives up the free permits whose time is over, or all that are free. Only the dispatcher calls it.
func (p *pacer) trim(all bool) {
	for range len(p.free) {
		if x := <-p.free; all {
			p.giveUp(x, 0)
		} else {
			p.release(x)
		}
	}
}

func (p *pacer) close() {
	p.trim(true)
	p.ending.Wait()
	p.engine.Close()
}
