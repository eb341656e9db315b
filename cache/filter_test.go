package cache_test

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/internal/testenv"
)

const listed = 20_000

func listAll(_ context.Context, add func(string)) error {
	for i := range listed {
		add(strconv.Itoa(i))
	}
	return nil
}

func newFilter(t *testing.T, options cache.FilterOptions) *cache.Filter {
	options.Name = "things"
	f, err := cache.NewFilter(options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(f.Close)
	return f
}

func awaitRefusal(t *testing.T, f *cache.Filter) {
	t.Helper()
	testenv.Eventually(t, "the filter to refuse", func() bool { return !f.MayHave(t.Context(), "absent") })
}

func TestAMillionAbsentIDsReachTheOriginAtMostAtTheStatedRate(t *testing.T) {
	t.Parallel()
	o, f, random := &origin{}, newFilter(t, cache.FilterOptions{List: listAll}), rand.New(rand.NewPCG(1, 2))
	c := o.cache(t, cache.Options[string]{Filter: f})
	awaitRefusal(t, f)
	for range 1_000_000 {
		c.get(strconv.FormatUint(random.Uint64()|1<<63, 36))
	}
	if n := o.loads.Load(); n > 10_000 {
		t.Errorf("%d reached it", n)
	}
	for i := range listed {
		testenv.Equal(t, "a listed id passes", f.MayHave(t.Context(), strconv.Itoa(i)), true)
	}
}

func TestAFilterInDoubtPassesEverything(t *testing.T) {
	t.Parallel()
	var failing atomic.Bool
	begin, failures := make(chan struct{}), make(chan error, 1000)
	f := newFilter(t, cache.FilterOptions{ReloadEvery: 50 * time.Millisecond, OnLoad: func(_ int, err error) {
		if err != nil {
			failures <- err
		}
	}, List: func(ctx context.Context, add func(string)) error {
		<-begin
		if failing.Load() {
			return nil
		}
		return listAll(ctx, add)
	}})
	testenv.Equal(t, "before the listing", f.MayHave(t.Context(), "absent"), true)
	testenv.Equal(t, "adding during it", f.Add(t.Context(), "added"), nil)
	close(begin)
	awaitRefusal(t, f)
	testenv.Equal(t, "the addition", f.MayHave(t.Context(), "added"), true)
	failing.Store(true)
	testenv.Equal(t, "the listing to fail", <-failures != nil, true)
	testenv.Equal(t, "after an empty listing", f.MayHave(t.Context(), "absent"), true)
}

func TestNoNodeRefusesAnIDAddedThroughAnother(t *testing.T) {
	t.Parallel()
	redis, url := startRedisWithACL(t)
	a, b := newFilter(t, cache.FilterOptions{List: listAll, Shared: connect(t, url, patient)}), newFilter(t, cache.FilterOptions{List: listAll, Shared: connect(t, url, patient)})
	awaitRefusal(t, b)
	for i := range 500 {
		id := "new " + strconv.Itoa(i)
		testenv.Equal(t, "adding", a.Add(t.Context(), id), nil)
		testenv.Equal(t, "at once, on the other", b.MayHave(t.Context(), id), true)
	}
	redis.Do(t, "FLUSHALL")
	testenv.Eventually(t, "the filter to refuse again", func() bool {
		testenv.Equal(t, "after Redis has lost it", b.MayHave(t.Context(), "new 7"), true)
		return !b.MayHave(t.Context(), "absent")
	})
	testenv.Equal(t, "once it refuses again", b.MayHave(t.Context(), "new 7"), true)
	redis.Stop(os.Kill)
	testenv.Equal(t, "without Redis", b.MayHave(t.Context(), "absent"), true)
	testenv.Equal(t, "adding without Redis fails", a.Add(t.Context(), "late") != nil, true)
}
