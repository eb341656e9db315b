// Package watch follows a file that people and deployment tools replace.
package watch

import (
	"bytes"
	"context"
	"os"
	"time"
)

const (
	// pollEvery is also how long new content must stand still, so that a file in
	// the middle of being written is passed over.
	pollEvery = 250 * time.Millisecond
	// coarsestTime is how long a second write can keep the first one's mtime.
	coarsestTime = 2 * time.Second
)

// File is a path and how to read it. Polling the path sees what notifications
// miss: renames, swapped symlinks and network mounts.
type File struct {
	Path string
	Read func(path string) ([]byte, error)
}

type reading struct {
	content []byte
	err     error
}

func (r reading) equals(other reading) bool {
	return (r.err == nil) == (other.err == nil) && bytes.Equal(r.content, other.content)
}

// Follow calls changed, until the context ends, each time the file settles on
// other content than it had, or becomes unreadable.
func (f File) Follow(ctx context.Context, content []byte, changed func([]byte, error)) {
	settled := reading{content: content}
	latest := settled
	var known os.FileInfo
	var knownSince time.Time
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		info, err := os.Stat(f.Path)
		if err != nil || known == nil || !os.SameFile(info, known) || info.Size() != known.Size() || !info.ModTime().Equal(known.ModTime()) {
			known, knownSince = info, time.Now()
		} else if time.Since(knownSince) > coarsestTime && latest.err == nil && latest.equals(settled) {
			continue
		}
		before := latest
		if latest.content, latest.err = f.Read(f.Path); latest.equals(before) && !latest.equals(settled) {
			settled = latest
			changed(settled.content, settled.err)
		}
	}
}
