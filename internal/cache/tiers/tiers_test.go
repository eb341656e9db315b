package tiers

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

func TestWhatExpiresOrIsEvictedLeavesNothingBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := New(Options[int]{MaxBytes: 100_000, Size: func(int) int { return 1000 }})
		defer c.Close()
		for i := range 1000 {
			_, _, _ = c.Get(t.Context(), Query[int]{
				Slot: Slot{strconv.Itoa(i / 3), strconv.Itoa(i % 3)}, Accept: (*Entry[int]).IsFresh, Timeout: time.Second,
				Load: func(context.Context, *Entry[int]) (*Entry[int], error) {
					return &Entry[int]{Fresh: time.Second, Keep: time.Second}, nil
				},
			})
		}
		records := func() int {
			synctest.Wait()
			c.mu.Lock()
			defer c.mu.Unlock()
			return len(c.variants) + len(c.flights) + len(c.joinable)
		}
		if n := records(); c.Bytes() == 0 || c.Bytes() > 100_000 || n > 100 {
			t.Fatal(c.Bytes(), n)
		}
		time.Sleep(sweepEvery + time.Second)
		if n := records(); c.Bytes() != 0 || n != 0 {
			t.Fatal(c.Bytes(), n)
		}
	})
}
