package filewatch

import (
	"encoding/binary"
	"maps"
	"time"

	"golang.org/x/sys/unix"
)

// writers uses inotify to track the files that have been written to and not yet closed. It finds
// no writers if inotify's limits are exhausted, or if inotify sees nothing, as on a network mount.
type writers struct {
	inotify int
	isOpen  bool
	// since holds, by watch descriptor, the time at which an unfinished write was first seen.
	since map[int32]time.Time
}

// busy reports whether any of the files is still being written. It sees only the writes that came
// after the first call with that path.
func (w *writers) busy(paths []string) bool {
	if !w.isOpen && (len(paths) == 0 || !w.open()) {
		return false
	}
	w.readEvents()
	current := map[int32]bool{}
	for _, path := range paths {
		// A file that is already watched keeps its descriptor. A replacement file gets a new one.
		if watch, err := unix.InotifyAddWatch(w.inotify, path, unix.IN_MODIFY|unix.IN_CLOSE_WRITE); err == nil {
			current[int32(watch)] = true
		}
	}
	maps.DeleteFunc(w.since, func(watch int32, since time.Time) bool {
		return !current[watch] || time.Since(since) > maxWriteWait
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

// readEvents updates w.since from the queued inotify events. It does not block.
func (w *writers) readEvents() {
	var buffer [4096]byte
	for {
		size, err := unix.Read(w.inotify, buffer[:])
		if err != nil || size == 0 {
			return
		}
		for events := buffer[:size]; len(events) >= unix.SizeofInotifyEvent; {
			var event unix.InotifyEvent
			_, _ = binary.Decode(events, binary.NativeEndian, &event) // The loop checked the length.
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
		_ = unix.Close(w.inotify) // The descriptor is only read, so no data can be lost.
	}
}
