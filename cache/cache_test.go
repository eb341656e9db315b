package cache_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/internal/testenv"
)

func alone(t *testing.T, options cache.Options[string], test func(*testing.T, *origin, node)) {
	synctest.Test(t, func(t *testing.T) {
		o := &origin{}
		o.values.Store("k", "old")
		test(t, o, o.cache(t, options))
	})
}

func TestOnlyNotFoundIsCachedOfErrors(t *testing.T) {
	alone(t, cache.Options[string]{}, func(t *testing.T, o *origin, c node) {
		o.down.Store(true)
		testenv.Equal(t, "in an outage", c.get("k"), errDown.Error())
		o.down.Store(false)
		testenv.Equal(t, "after it", c.get("k"), "old")

		c.get("absent")
		o.values.Store("absent", "made")
		time.Sleep(20 * time.Second)
		testenv.Equal(t, "within 30 s", c.get("absent"), cache.ErrNotFound.Error())
		time.Sleep(10 * time.Second)
		testenv.Equal(t, "after 30 s", c.get("absent"), "made")
	})
}

func TestTimesAreJitteredAndNeverExceeded(t *testing.T) {
	alone(t, cache.Options[string]{TTL: 100 * time.Second}, func(t *testing.T, o *origin, c node) {
		loadsAfter := func(d time.Duration) int64 {
			time.Sleep(d)
			for i := range 1000 {
				o.values.Store(strconv.Itoa(i), "v")
				c.get(strconv.Itoa(i))
			}
			return o.loads.Swap(0)
		}
		first, halfway, last := loadsAfter(0), loadsAfter(95*time.Second), loadsAfter(5*time.Second)
		if first != 1000 || halfway < 400 || halfway > 600 || halfway+last != 1000 {
			t.Fatal(first, halfway, last)
		}
	})
}

func TestAHotKeyIsRefreshedAhead(t *testing.T) {
	alone(t, cache.Options[string]{TTL: 10 * time.Second}, func(t *testing.T, o *origin, c node) {
		c.get("k")
		o.afterRead.Store(new(func(context.Context) { time.Sleep(200 * time.Millisecond) }))
		for range 1200 {
			before := time.Now()
			c.get("k")
			if time.Since(before) > 0 {
				t.Fatal("a read waited")
			}
			time.Sleep(50 * time.Millisecond)
		}
		if n := o.loads.Load(); n < 7 || n > 8 {
			t.Fatalf("%d loads in a minute", n)
		}
	})
}

func TestStaleCopies(t *testing.T) {
	alone(t, cache.Options[string]{TTL: time.Minute, StaleFor: time.Hour}, func(t *testing.T, o *origin, c node) {
		c.get("k")
		o.down.Store(true)
		time.Sleep(time.Hour)
		value, age, err := c.Stale(t.Context(), "k")
		if c.get("k") != errDown.Error() || value != "old" || age != time.Hour || err != nil {
			t.Fatal(value, age, err)
		}
		time.Sleep(time.Minute)
		if _, _, err := c.Stale(t.Context(), "k"); !errors.Is(err, cache.ErrNoCopy) {
			t.Fatal(err)
		}
	})
}

func TestALoadOutlivesItsCallerButNotADelete(t *testing.T) {
	alone(t, cache.Options[string]{}, func(t *testing.T, o *origin, c node) {
		release := o.hold()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := c.Get(ctx, "k")
		testenv.Equal(t, "the first caller", err, context.DeadlineExceeded)
		second := make(chan string)
		go func() { second <- c.get("k") }()
		synctest.Wait()

		o.afterRead.Store(nil)
		o.values.Store("k", "new")
		testenv.Equal(t, "deleting", c.Delete(t.Context(), "k"), nil)
		testenv.Equal(t, "a read after the write", c.get("k"), "new")
		release()
		testenv.Equal(t, "a read from before it", <-second, "old")
		testenv.Equal(t, "in the end", c.get("k"), "new")
		testenv.Equal(t, "loads", o.loads.Load(), 2)
	})
}

func TestAPanicIsTheCallersError(t *testing.T) {
	alone(t, cache.Options[string]{}, func(t *testing.T, o *origin, c node) {
		o.afterRead.Store(new(func(context.Context) { panic("oh") }))
		testenv.Equal(t, "the error", c.get("k"), "the loader panicked: oh")
		o.afterRead.Store(nil)
		testenv.Equal(t, "the next read", c.get("k"), "old")
	})
}

func TestMemoryIsBounded(t *testing.T) {
	alone(t, cache.Options[string]{MaxBytes: 100_000}, func(t *testing.T, o *origin, c node) {
		for i := range 500 {
			o.values.Store(strconv.Itoa(i), strings.Repeat("x", 10_000))
			c.get(strconv.Itoa(i))
		}
		time.Sleep(2 * time.Second)
		kept := 0
		for i := range 500 {
			if _, _, err := c.Stale(t.Context(), strconv.Itoa(i)); err == nil {
				kept++
			}
		}
		if kept == 0 || kept > 10 {
			t.Fatalf("%d are kept", kept)
		}
	})
}

func TestBadInputSaysWhy(t *testing.T) {
	o := &origin{}
	_, noTTL := cache.New(cache.Options[string]{Load: o.load})
	_, noName := cache.New(cache.Options[string]{Load: o.load, TTL: 1, Shared: store{}, Name: "a b"})
	_, noList := cache.NewFilter(cache.FilterOptions{})
	_, longKey := o.cache(t, cache.Options[string]{}).Get(t.Context(), strings.Repeat("k", 4097))
	odd, _ := cache.New(cache.Options[func()]{TTL: 1, Load: func(context.Context, string) (func(), error) { return func() {}, nil }})
	defer odd.Close()
	_, noJSON := odd.Get(t.Context(), "k")
	for want, err := range map[string]error{"TTL are required": noTTL, "Name must be": noName, "needs List": noList, "longer than 4 KiB": longKey, "JSON": noJSON} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
