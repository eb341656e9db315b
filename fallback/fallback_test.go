package fallback

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

var errDown = errors.New("10.0.0.7 is down")

func gives(text string) func(context.Context) (string, error) {
	return func(context.Context) (string, error) { return text, nil }
}

func fails(err error) func(context.Context) (string, error) {
	return func(context.Context) (string, error) { return "", err }
}

func hangs(ctx context.Context) (string, error) {
	<-ctx.Done()
	return "", ctx.Err()
}

func aged(rung func(context.Context) (string, error)) func(context.Context) (string, time.Duration, error) {
	return func(ctx context.Context) (string, time.Duration, error) {
		text, err := rung(ctx)
		return text, time.Minute, err
	}
}

func TestLadder(t *testing.T) {
	static, down := func() string { return "default" }, fails(errDown)
	for want, rungs := range map[string]Rungs[string]{
		"new from origin, 0s old, after 0s: <nil>":                                                  {gives("new"), aged(gives("old")), gives("other"), static},
		"old from stale, 1m0s old, after 0s: <nil>":                                                 {down, aged(gives("old")), gives("other"), static},
		"other from backup, 0s old, after 0s: <nil>":                                                {down, aged(down), gives("other"), static},
		"default from static, 0s old, after 0s: <nil>":                                              {fails(Unrepeatable(errDown)), nil, gives("other"), static},
		" from origin, 0s old, after 0s: not found":                                                 {fails(Final(errors.New("not found"))), aged(gives("old")), nil, static},
		"old from stale, 1m0s old, after 5.4s: <nil>":                                               {hangs, aged(gives("old")), nil, nil},
		"other from backup, 0s old, after 5s: <nil>":                                                {hangs, aged(hangs), gives("other"), nil},
		"default from static, 0s old, after 6s: <nil>":                                              {hangs, aged(hangs), hangs, static},
		" from error, 0s old, after 0s: The service is not available right now. Try again shortly.": {down, aged(down), down, nil},
	} {
		synctest.Test(t, func(t *testing.T) {
			var heard []Source
			l, _ := New(Options{Timeout: 6 * time.Second, OnDegraded: func(s Source, _ time.Duration, _ error) { heard = append(heard, s) }})
			start := time.Now()
			r, err := Do(t.Context(), l, rungs)
			if got := fmt.Sprintf("%s from %s, %v old, after %v: %v", r.Value, r.Source, r.Age, time.Since(start).Round(time.Millisecond), err); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			counts := map[Source]Counts{Stale: {Stale: 1}, Backup: {Backup: 1}, Static: {Static: 1}, Failed: {Failed: 1}}[r.Source]
			if degraded := r.Source != Origin; l.Counts() != counts || degraded != (r.Cause != nil) || degraded != (len(heard) == 1) || r.Source == Failed && !errors.Is(err, errDown) {
				t.Errorf("%s: counted %+v, heard %v, cause %v", want, l.Counts(), heard, r.Cause)
			}
		})
	}
}

func TestACallerThatLeavesIsNotDegraded(t *testing.T) {
	l, _ := New(Options{})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Do(ctx, l, Rungs[string]{hangs, aged(gives("old")), nil, nil}); !errors.Is(err, context.Canceled) || l.Counts() != (Counts{}) {
		t.Fatal(err, l.Counts())
	}
}

func TestAForceEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, _ := New(Options{})
		rungs := Rungs[string]{Origin: gives("new"), Backup: gives("other")}
		l.Force(time.Minute)
		during, _ := Do(t.Context(), l, rungs)
		time.Sleep(time.Minute)
		if after, _ := Do(t.Context(), l, rungs); during.Source != Backup || !errors.Is(during.Cause, ErrForced) || after.Source != Origin {
			t.Fatal(during, after)
		}
	})
}
