package caching

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/gateway/upstream"
)

const (
	// streamAfter is how long a body of unknown length may take. A slower one is taken for a
	// stream, and is not stored.
	streamAfter = time.Second
	// minGatherTime is the time that any body gets, however near the call's deadline is.
	minGatherTime = 100 * time.Millisecond
)

// gather reads a response's body so that it can be stored. If the body is larger than maxSize, or
// is still arriving when the time is up, isWhole is false, and response.Body can still be read from
// its start.
func gather(
	life context.Context,
	response *http.Response,
	maxSize int64,
	deadline time.Time,
) (body []byte, isWhole bool, err error) {
	if response.ContentLength > maxSize {
		return nil, false, nil
	}
	allowed := max(time.Until(deadline), minGatherTime)
	isLengthUnknown := response.ContentLength < 0
	if isLengthUnknown {
		allowed = min(allowed, streamAfter)
	}
	rest := &chunkReader{chunks: make(chan []byte)}
	lastChunk := time.Now()
	go rest.pump(life, response.Body)
	timer := time.NewTimer(allowed)
	defer timer.Stop()
	for inTime := true; inTime && int64(len(body)) <= maxSize; {
		select {
		case chunk, more := <-rest.chunks:
			if !more && errors.Is(rest.err, io.EOF) {
				return bytes.Clone(body), true, nil
			}
			if !more {
				return nil, false, rest.err
			}
			body = append(body, chunk...)
			lastChunk = time.Now()
		case <-timer.C:
			inTime = false
			// A body that has stalled is better left to the fallback chain than passed on to be cut
			// off.
			if !isLengthUnknown && allowed > minGatherTime && time.Since(lastChunk) > allowed*9/10 {
				return nil, false, upstream.ErrTimeout
			}
		}
	}
	rest.unread = body
	response.Body = io.NopCloser(rest)
	return nil, false, nil
}

// chunkReader reads a body in a goroutine of its own, so that a reader can stop waiting for a chunk
// when a timer fires, and another can go on from there.
type chunkReader struct {
	chunks chan []byte
	// unread is returned by Read before any further chunk.
	unread []byte
	// err may be read once chunks is closed.
	err error
}

// pump sends the body's chunks until the body or life ends, and then closes the body.
func (c *chunkReader) pump(life context.Context, body io.ReadCloser) {
	defer close(c.chunks)
	defer body.Close()
	buffer := make([]byte, 16<<10)
	for c.err == nil {
		var n int
		n, c.err = body.Read(buffer)
		select {
		case c.chunks <- bytes.Clone(buffer[:n]):
		case <-life.Done():
			c.err = life.Err()
		}
	}
}

func (c *chunkReader) Read(into []byte) (int, error) {
	for len(c.unread) == 0 {
		var more bool
		c.unread, more = <-c.chunks
		if !more {
			return 0, c.err
		}
	}
	n := copy(into, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
