package redis

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// randomLimit is a table with the rules that it is charged under. Most charges use the first rule.
type randomLimit struct {
	table *store.Table
	rules []*algorithm.Rule
}

// batchMaker makes the random batches of one seed.
type batchMaker struct {
	*rand.Rand
	limits []randomLimit
	// keys has groups of keys. A step keeps to one group, so that it is atomic on a Cluster too.
	keys   [][]store.Key
	period int64
	// calendar is a rule whose boundaries the clock visits.
	calendar *algorithm.Rule
	// oddOneIn is how rare the steps that cannot be plain are.
	oddOneIn int
	opened   []*store.Step
}

func newBatchMaker(t *testing.T, seed uint64) *batchMaker {
	m := &batchMaker{Rand: rand.New(rand.NewPCG(seed, 19))}
	m.oddOneIn = pick(m.Rand, 3, 10, 40)
	m.period = pick[int64](m.Rand, 1000, 1e6, 7e6+1, 3600e6)
	for _, lane := range []int{0, 1, 2, 31} {
		m.keys = append(m.keys, []store.Key{keyOf(keyIn(lane, 0)), keyOf(keyIn(lane, 1))})
	}
	add := func(rules ...*algorithm.Rule) {
		m.limits = append(m.limits, randomLimit{store.NewTable(store.Live, fmt.Sprint(seed, "-", len(m.limits)), ""), rules})
	}
	bucket := func(amount, burst int64) *algorithm.Rule {
		rule := algorithm.NewBucket(algorithm.TokenBucket, amount, m.period)
		rule.Limit = min(burst, algorithm.MaxAmount)
		return &rule
	}
	window := func(kind algorithm.Kind, limit, period int64) *algorithm.Rule {
		return &algorithm.Rule{Kind: kind, Limit: limit, Period: period}
	}

	n := pick[int64](m.Rand, 3, 17, 100, 1501)
	fractional := bucket(n, n)
	fractional.Spare = fractional.Den / 2
	add(bucket(n, n), bucket(n, n), bucket(n, 2*n), bucket(3*n+1, n), bucket(n/2, n), fractional)
	// This bucket's capacity is just below, at, or beyond plainBound.
	vast := bucket(pick[int64](m.Rand, 999_999_937, 3_000_001, 899_999_999_999_999), 0)
	vast.Limit = min(pick(m.Rand, plainBound/vast.Den-1, plainBound/vast.Den, plainBound/vast.Den+1, 3*plainBound/vast.Den), algorithm.MaxAmount)
	add(vast)
	add(window(algorithm.FixedWindow, n, m.period), window(algorithm.FixedWindow, n/2, m.period),
		&algorithm.Rule{Kind: algorithm.FixedWindow, Period: m.period, Closed: true})
	add(window(algorithm.FixedWindow, algorithm.MaxAmount-m.Int64N(2), m.period))
	add(window(pick(m.Rand, algorithm.SlidingWindow, algorithm.SlidingLog), n, m.period))

	zone := testenv.Must[*time.Location](t)(time.LoadLocation(pick(m.Rand, "America/Havana", "Asia/Kathmandu", "UTC")))
	m.calendar = &algorithm.Rule{Kind: algorithm.FixedWindow, Limit: 5 * n, Period: 86400e6, Calendar: algorithm.Day, Zone: zone}
	if seed%2 == 0 {
		add(m.calendar)
		add(window(pick(m.Rand, algorithm.FixedWindow, algorithm.SlidingWindow, algorithm.SlidingLog), 9*n, 86400e6))
	} else {
		// A candidate's windows are no budgets, so they can be part of a wide call.
		m.limits = append(m.limits, randomLimit{store.NewTable(store.Candidate, fmt.Sprint(seed), ""), []*algorithm.Rule{m.calendar}})
	}
	return m
}

// nextTime returns the time of the batch after the one at now.
func (m *batchMaker) nextTime(now int64) int64 {
	switch m.IntN(8) {
	case 0:
		return max(now, m.calendar.WindowEnd(now)+pick[int64](m.Rand, -1, 0, 1, clockMargin-1, clockMargin))
	case 1:
		return now - now%m.period + m.period - m.Int64N(2)
	}
	return now + pick(m.Rand, 0, 1, m.Int64N(m.period/50), m.Int64N(m.period/3), clockMargin/2)
}

func (m *batchMaker) charge(l randomLimit, key store.Key, mode store.Mode) store.Charge {
	c := store.Charge{Table: l.table, Key: key, Rule: l.rules[0], Mode: mode}
	if m.IntN(m.oddOneIn) == 0 {
		c.Rule = pick(m.Rand, l.rules...)
	}
	limit := l.rules[0].Limit
	c.Cost = pick(m.Rand, 1, 1, 1, 2, 1+m.Int64N(limit/10+1), 1+m.Int64N(limit/10+1), limit/2+1, limit+m.Int64N(2))
	c.Cost = min(c.Cost, algorithm.MaxAmount)
	return c
}

func (m *batchMaker) step() *store.Step {
	isOdd := m.IntN(m.oddOneIn) == 0
	if isOdd && len(m.opened) > 0 && m.IntN(3) == 0 {
		return m.redemption(pick(m.Rand, m.opened...))
	}
	step := &store.Step{}
	keys := pick(m.Rand, m.keys...)
	mode := pick(m.Rand, store.Enforce, store.Enforce, store.Enforce, store.Enforce, store.Force)
	for _, i := range m.Perm(len(m.limits))[:pick(m.Rand, 1, 1, 1, 2, 3)] {
		l := m.limits[i]
		if !isOdd && mode == store.Force && l.rules[0].Kind != algorithm.FixedWindow {
			l = m.limits[2] // Only forced charges may name a counter twice.
		}
		c := m.charge(l, pick(m.Rand, keys...), mode)
		if isOdd {
			c.Mode = pick(m.Rand, store.Enforce, store.Enforce, store.Shadow, store.Partial, store.Peek, store.Force, store.Refund, store.Refund, store.Reset)
			c.Floor = pick[int64](m.Rand, 0, 0, 0, 1)
			c.Cost = pick(m.Rand, c.Cost, c.Cost, c.Cost, 0)
		}
		step.Charges = append(step.Charges, c)
	}
	if isOdd && m.IntN(3) == 0 {
		step.Ticket = store.Ticket{Action: pick(m.Rand, store.Open, store.Open, store.Try), Life: 4 * m.period}
		for i := range step.Ticket.ID {
			step.Ticket.ID[i] = byte(m.Uint32())
		}
		if step.Ticket.Action == store.Open {
			m.opened = append(m.opened[max(len(m.opened)-8, 0):], step)
		}
	}
	return step
}

func (m *batchMaker) redemption(opened *store.Step) *store.Step {
	step := &store.Step{Ticket: opened.Ticket, Charges: slices.Clone(opened.Charges)}
	step.Ticket.Action = store.Finish
	for i := range step.Charges {
		c := &step.Charges[i]
		c.Mode = pick(m.Rand, store.Refund, store.Refund, store.Force)
		c.Floor = 0
	}
	return step
}

func (m *batchMaker) batch() (steps []*store.Step) {
	for size := pick(m.Rand, 1, 3, 10, 40, 150); len(steps) < size; {
		steps = append(steps, m.step())
		if last := steps[len(steps)-1]; last.Ticket.Action == store.NoTicket && m.IntN(5) == 0 {
			steps = append(steps, cloneSteps(slices.Repeat([]*store.Step{last}, 1+m.IntN(12)))...)
		}
	}
	return steps
}

// hugeBatch returns steps whose input has more than maxLooseValues values.
func (m *batchMaker) hugeBatch() []*store.Step {
	huge := &store.Step{}
	rule := &algorithm.Rule{Kind: algorithm.FixedWindow, Limit: 1500, Period: m.period}
	for i := range int64(maxLooseValues / termsSize) {
		table := store.NewTable(store.Live, fmt.Sprint(m.limits[0].table.ID, "-", i), "")
		huge.Charges = append(huge.Charges, store.Charge{Table: table, Key: m.keys[0][0], Rule: rule, Cost: i + 1})
	}
	return cloneSteps([]*store.Step{m.step(), m.step(), huge, huge})
}

func cloneSteps(steps []*store.Step) (clones []*store.Step) {
	for _, step := range steps {
		clones = append(clones, &store.Step{Charges: slices.Clone(step.Charges), Ticket: step.Ticket})
	}
	return clones
}

// compareBatches sends the same random batches to Redis and to the memory store, and returns what
// went through the Redis client. The first seeds may use the direct connections too.
func compareBatches(t *testing.T, url string, seeds uint64) *spy {
	var now atomic.Int64
	now.Store(time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC).UnixMicro())
	s := open(t, Options{URL: url, Clock: now.Load})
	model := testenv.Must[*memory.Store](t)(memory.Open(memory.Options{Clock: now.Load}))
	defer model.Close()
	seen := spyOn(s)
	if len(s.lanes) > 1 {
		awaitWide(t, s)
	}
	var partlyAdmittedRuns int
	for seed := range seeds {
		if seed == seeds/3 {
			forbidDirect(t, s)
		}
		m := newBatchMaker(t, seed)
		for round := range 25 {
			now.Store(m.nextTime(now.Load()))
			got := m.batch()
			if seed == seeds-1 && round == 10 {
				got = m.hugeBatch()
			}
			want := cloneSteps(got)
			s.ApplyEach(t.Context(), got)
			model.ApplyEach(t.Context(), want)
			for i := range got {
				if !haveSameResults(got[i], want[i]) {
					t.Fatalf("seed %d, round %d, step %d:\n got %s\nwant %s", seed, round, i, describe(got[i]), describe(want[i]))
				}
				if i > 0 && isRefusedRepeat(got[i-1], got[i]) {
					partlyAdmittedRuns++
				}
			}
		}
	}
	for what, count := range map[string]int64{
		"plain charges": seen.plain.Load(), "deferred charges": seen.deferred.Load(), "calls with other steps": seen.withOthers.Load(),
		"calls with only plain steps": seen.calls.Load() - seen.withOthers.Load(), "partly admitted runs": int64(partlyAdmittedRuns),
	} {
		t.Log(what, count)
		if count < 20 {
			t.Errorf("there were only %d %s", count, what)
		}
	}
	testenv.Equal(t, "an input was wrapped", seen.wrapped.Load() > 0, true)
	return seen
}

func haveSameResults(a, b *store.Step) bool {
	hasReceipts := a.Ticket.Action == store.Try && a.Admitted()
	return a.Err == nil && b.Err == nil && a.Now == b.Now && a.Ticket == b.Ticket && slices.Equal(a.Charges, b.Charges) &&
		(!hasReceipts || slices.EqualFunc(a.Receipts, b.Receipts, isSameReceipt))
}

// isSameReceipt ignores the other fields of a receipt which says that nothing was charged.
func isSameReceipt(a, b algorithm.Receipt) bool { return a == b || a.At == 0 && b.At == 0 }

func isRefusedRepeat(before, step *store.Step) bool {
	first, second := before.Charges[0], step.Charges[0]
	first.Outcome = second.Outcome
	return len(step.Charges) == 1 && first == second && isPlainCharge(&first) && before.Admitted() && !step.Admitted()
}

func describe(step *store.Step) string {
	text := fmt.Sprintf("at %d, error %v, ticket %+v, receipts %v", step.Now, step.Err, step.Ticket, step.Receipts)
	for _, c := range step.Charges[:min(len(step.Charges), 5)] {
		text += fmt.Sprintf("\n  %s %s mode %d cost %d floor %d %+v: %+v", c.Table.Name, c.Key.Bytes(), c.Mode, c.Cost, c.Floor, *c.Rule, c.Outcome)
	}
	return text
}

func TestBatchesAgreeWithMemory(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	compareBatches(t, server.URL(), 60)
	wantTTLs(t, server)
}

func TestBatchesAgreeWithMemoryOnCluster(t *testing.T) {
	t.Parallel()
	if seen := compareBatches(t, testenv.StartCluster(t, false).URL, 30); seen.wide.Load() < 20 {
		t.Errorf("there were only %d wide calls", seen.wide.Load())
	}
}
