package filewatch

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestFollow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		in := func(name string) string { return filepath.Join(dir, name) }
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		// Every version has one size and one mtime, as a careless copy can give them.
		write := func(name, text string) {
			must(os.MkdirAll(filepath.Dir(in(name)), 0o700))
			must(os.WriteFile(in(name), []byte(text), 0o600))
			must(os.Chtimes(in(name), time.Unix(1, 0), time.Unix(1, 0)))
		}
		link := func(target, name string) {
			must(os.Symlink(target, in("next")))
			must(os.Rename(in("next"), in(name)))
		}
		var mu sync.Mutex
		var seen []string
		after := func(what string, wait time.Duration, want ...string) {
			t.Helper()
			time.Sleep(wait)
			mu.Lock()
			defer mu.Unlock()
			if !slices.Equal(seen, want) {
				t.Errorf("after %s: got %q, want %q", what, seen, want)
			}
			seen = nil
		}
		write("file", "1")
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go SingleFile(in("file"), os.ReadFile).Follow(ctx, []File{{in("file"), []byte("1")}}, func(files []File, err error) {
			mu.Lock()
			defer mu.Unlock()
			seen = append(seen, string(files[0].Content))
			if err != nil {
				seen[len(seen)-1] = "unreadable"
			}
		})
		after("no change", time.Second+time.Millisecond)
		write("file", "2")
		after("a write within one mtime", time.Minute, "2")
		write("new", "3")
		must(os.Rename(in("new"), in("file")))
		after("a rename", time.Minute, "3")
		write("file", "ha")
		after("half a write", pollEvery)
		write("file", "half")
		after("the whole write", time.Minute, "half")
		must(os.Remove(in("file")))
		after("removal", time.Minute, "unreadable")
		write("v1/file", "4")
		link("v1", "data")
		link("data/file", "file")
		after("mounting", time.Minute, "4")
		write("v2/file", "5")
		link("v2", "data")
		after("a swapped symlink", time.Minute, "5")
	})
}
