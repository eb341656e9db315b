package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"
)

const (
	// A body of unknown length that takes longer than this is a stream, and is not stored.
	streamAfter = time.Second
	leastGather = 100 * time.Millisecond
)

// gather reads a body that may be stored. If it is too large, or still arriving when the
// time is up, the response is left with one that reads the same as it would have.
func gather(
	life context.Context,
	response *http.Response,
	most int64,
	by time.Time,
) (body []byte, isWhole bool, err error) {
	if response.ContentLength > most {
		return nil, false, nil
	}
	span := max(time.Until(by), leastGather)
	isStream := response.ContentLength < 0
	if isStream {
		span = min(span, streamAfter)
	}
	rest := &chunks{next: make(chan []byte)}
	heard := time.Now()
	go rest.read(life, response.Body)
	patience := time.NewTimer(span)
	defer patience.Stop()
	for isQuick := true; isQuick && int64(len(body)) <= most; {
		select {
		case chunk, more := <-rest.next:
			if !more && errors.Is(rest.err, io.EOF) {
				return bytes.Clone(body), true, nil
			}
			if !more {
				return nil, false, rest.err
			}
			body, heard = append(body, chunk...), time.Now()
		case <-patience.C:
			// One that has stalled is better left to the ladder than passed on to be cut.
			isQuick = false
			if !isStream && span > leastGather && time.Since(heard) > span*9/10 {
				return nil, false, errTimeout
			}
		}
	}
	rest.unread, response.Body = body, io.NopCloser(rest)
	return nil, false, nil
}

// chunks lets a read be waited for with a timer, and be taken up again after it.
type chunks struct {
	next   chan []byte
	unread []byte
	// err may be read once next is closed.
	err error
}

func (c *chunks) read(life context.Context, body io.ReadCloser) {
	defer close(c.next)
	defer body.Close()
	for buffer := make([]byte, 16<<10); c.err == nil; {
		var n int
		n, c.err = body.Read(buffer)
		select {
		case c.next <- bytes.Clone(buffer[:n]):
		case <-life.Done():
			c.err = life.Err()
		}
	}
}

func (c *chunks) Read(b []byte) (int, error) {
	for len(c.unread) == 0 {
		var more bool
		c.unread, more = <-c.next
		if !more {
			return 0, c.err
		}
	}
	n := copy(b, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
