// Package filewatch follows files that people and deployment tools replace.
package filewatch

import (
	"bytes"
	"context"
	"os"
	"slices"
	"time"
)

const (
	// pollEvery is also how long new content must stand still, so that a file in
	// the middle of being written is passed over.
	pollEvery = 250 * time.Millisecond
	// coarsestTime is how long a second write can keep the first one's mtime.
	coarsestTime = 2 * time.Second
	// longestWrite is how long a writer is waited for, since one may never close its file.
	longestWrite = time.Minute
)

// File is a path and what was read there.
type File struct {
	Path    string
	Content []byte
}

// Source is some files and how to read one. Polling their paths sees what
// notifications miss: renames, swapped symlinks and network mounts.
type Source struct {
	List func() ([]string, error)
	Read func(path string) ([]byte, error)
}

// One is a Source of one file.
func One(path string, read func(string) ([]byte, error)) Source {
	return Source{func() ([]string, error) { return []string{path}, nil }, read}
}

// Load reads the files.
func (s Source) Load() (files []File, err error) {
	paths, err := s.List()
	for i := 0; err == nil && i < len(paths); i++ {
		files = append(files, File{Path: paths[i]})
		files[i].Content, err = s.Read(paths[i])
	}
	return files, err
}

// stat gives nothing where it fails, and reading then says why.
func (s Source) stat() (infos []os.FileInfo) {
	paths, _ := s.List()
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return nil
		}
		infos = append(infos, info)
	}
	return infos
}

func unchanged(a, b os.FileInfo) bool {
	return os.SameFile(a, b) && a.Name() == b.Name() && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

type reading struct {
	files []File
	err   error
}

func (r reading) equals(other reading) bool {
	return (r.err == nil) == (other.err == nil) &&
		slices.EqualFunc(
			r.files,
			other.files,
			func(a, b File) bool { return a.Path == b.Path && bytes.Equal(a.Content, b.Content) },
		)
}

// Follow calls changed, until the context ends, each time the files settle on
// other content than they had, or become unreadable. On Linux it waits until
// a program that is writing one of them has closed it.
func (s Source) Follow(ctx context.Context, files []File, changed func([]File, error)) {
	if slices.ContainsFunc(s.stat(), func(info os.FileInfo) bool { return !info.Mode().IsRegular() }) {
		return // a pipe can be read only once
	}
	settled := reading{files: files}
	latest := settled
	var known []os.FileInfo
	knownSince := time.Now()
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	var writing writers
	defer writing.close()
	isBeingWritten := func() bool {
		paths, _ := s.List() // loading says why that failed
		return writing.busy(paths)
	}
	isBeingWritten() // this begins to watch
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		if isBeingWritten() {
			continue
		}
		if infos := s.stat(); infos == nil || !slices.EqualFunc(infos, known, unchanged) {
			known, knownSince = infos, time.Now()
		} else if time.Since(knownSince) > coarsestTime && latest.err == nil && latest.equals(settled) {
			continue
		}
		before := latest
		latest.files, latest.err = s.Load()
		if latest.equals(before) && !latest.equals(settled) {
			settled = latest
			changed(settled.files, settled.err)
		}
	}
}
