// Package filewatch polls files for changes, whether they are edited in place or replaced.
//
// watch.go has the polling. The writers_*.go files detect a write that is still in progress.
package filewatch

import (
	"bytes"
	"context"
	"os"
	"slices"
	"time"
)

const (
	// pollEvery is the time between polls. New content must stay the same for this long, so that a
	// partly written file is not reported.
	pollEvery = 250 * time.Millisecond
	// mtimeGranularity is the coarsest resolution of modification times that is allowed for. Two
	// writes this close together may leave the same time.
	mtimeGranularity = 2 * time.Second
	// maxWriteWait bounds the wait for a writer to close a file, since it may never do so.
	maxWriteWait = time.Minute
)

// File is a path and the content that was read from it.
type File struct {
	Path    string
	Content []byte
}

// Source is a set of files to load and watch. It polls their paths, which catches changes that
// notifications miss: renames, swapped symlinks and writes on network mounts.
type Source struct {
	// List returns the paths that are in the set now.
	List func() ([]string, error)
	// Read returns the content of one file.
	Read func(path string) ([]byte, error)
}

// SingleFile returns a Source that has only the file at path, and reads it with read.
func SingleFile(path string, read func(string) ([]byte, error)) Source {
	return Source{func() ([]string, error) { return []string{path}, nil }, read}
}

// Load reads all the files. It stops at the first error, and then returns the files so far,
// including the file that failed.
func (s Source) Load() (files []File, err error) {
	paths, err := s.List()
	for i := 0; err == nil && i < len(paths); i++ {
		files = append(files, File{Path: paths[i]})
		files[i].Content, err = s.Read(paths[i])
	}
	return files, err
}

// stat returns the metadata of each file, or nil on a failure. Load reports the cause.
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

// unchanged reports whether a and b describe the same file, with the same size and time.
func unchanged(a, b os.FileInfo) bool {
	return os.SameFile(a, b) && a.Name() == b.Name() && a.Size() == b.Size() && a.ModTime().Equal(b.ModTime())
}

// loadResult is what one call to Load returned.
type loadResult struct {
	files []File
	err   error
}

// equals reports whether both results have the same files. Any two errors count as equal.
func (r loadResult) equals(other loadResult) bool {
	sameFile := func(a, b File) bool { return a.Path == b.Path && bytes.Equal(a.Content, b.Content) }
	return (r.err == nil) == (other.err == nil) && slices.EqualFunc(r.files, other.files, sameFile)
}

// Follow blocks until ctx ends. It calls changed each time the files settle on new content or
// become unreadable. The files argument is the content that the caller already has.
//
// On Linux, Follow waits until a program that is writing a file has closed it. It returns at once
// if a path is not a regular file.
func (s Source) Follow(ctx context.Context, files []File, changed func([]File, error)) {
	if slices.ContainsFunc(s.stat(), func(info os.FileInfo) bool { return !info.Mode().IsRegular() }) {
		return // A pipe can be read only once.
	}
	settled := loadResult{files: files}
	latest := settled
	var known []os.FileInfo
	knownSince := time.Now()
	ticker := time.NewTicker(pollEvery)
	defer ticker.Stop()
	var writing writers
	defer writing.close()
	isBeingWritten := func() bool {
		paths, _ := s.List() // Load reports this error.
		return writing.busy(paths)
	}
	isBeingWritten() // The first call starts watching for writers.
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
			known = infos
			knownSince = time.Now()
		} else if time.Since(knownSince) > mtimeGranularity && latest.err == nil && latest.equals(settled) {
			continue // The metadata has been stable for so long that the content cannot have changed.
		}
		before := latest
		latest.files, latest.err = s.Load()
		// Report new content only once two polls in a row have seen it.
		if latest.equals(before) && !latest.equals(settled) {
			settled = latest
			changed(settled.files, settled.err)
		}
	}
}
