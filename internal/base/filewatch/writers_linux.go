package filewatch

import (
	"encoding/binary"
	"maps"
	"time"

	"golang.org/x/sys/unix"
)

// writers knows, through inotify, which files have been written to and not yet closed. Where
// inotify is used up or sees nothing, as on a network mount, it knows of none.
type writers struct {
	inotify int
	isOpen  bool
	// since has, by watch, when the writing of a file was first seen.
	since map[int32]time.Time
}

// busy watches the paths from this call on, and reports whether a file is still being written.
func (w *writers) busy(paths []string) bool {
	if !w.isOpen && (len(paths) == 0 || !w.open()) {
		return false
	}
	w.readEvents()
	current := map[int32]bool{}
	for _, path := range paths {
		// A file that is watched already keeps its watch, and one that has replaced it gets a new one.
		if watch, err := unix.InotifyAddWatch(w.inotify, path, unix.IN_MODIFY|unix.IN_CLOSE_WRITE); err == nil {
			current[int32(watch)] = true
		}
	}
	maps.DeleteFunc(w.since, func(watch int32, since time.Time) bool {
		return !current[watch] || time.Since(since) > longestWrite
	})
	return len(w.since) > 0
}

func (w *writers) open() bool {
	var err error
	w.inotify, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	w.isOpen = err == nil
	w.since = map[int32]time.Time{}
	return w.isOpen
}

func (w *writers) readEvents() {
	var buffer [4096]byte
	for {
		size, err := unix.Read(w.inotify, buffer[:])
		if err != nil || size == 0 {
			return
		}
		for events := buffer[:size]; len(events) >= unix.SizeofInotifyEvent; {
			var event unix.InotifyEvent
			_, _ = binary.Decode(events, binary.NativeEndian, &event) // there is enough for one
			events = events[unix.SizeofInotifyEvent+int(event.Len):]
			if event.Mask&unix.IN_MODIFY == 0 {
				delete(w.since, event.Wd)
			} else if w.since[event.Wd].IsZero() {
				w.since[event.Wd] = time.Now()
			}
		}
	}
}

func (w *writers) close() {
	if w.isOpen {
		_ = unix.Close(w.inotify) // nothing was written to it
	}
}
