package gateway

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/httpcache"
	"github.com/weirhq/weir/internal/tiers"
)

const (
	// A body of unknown length that takes longer than this is a stream, and is not stored.
	streamAfter = time.Second
	// unstorableFor is how long it is remembered that an answer could not be stored, so that its callers do not queue.
	unstorableFor = 2 * time.Minute
)

// fill asks the origin for the cache. It runs on when its client has left, since others may be waiting.
type fill struct {
	route  *route
	call   call
	client context.Context

	// These are for the exchange whose load it was. own is an answer that is for it alone.
	own         *http.Response
	reason      string
	revalidated bool
}

func (f *fill) refresh(ctx context.Context, old *entry) (*entry, error) {
	// The entry may be that of a request with other headers.
	if !old.Value.Suits(f.call.request.Header) {
		return &entry{Value: &httpcache.Answer{}}, nil
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	return (&fill{route: f.route, call: f.call, client: ctx}).load(ctx, old)
}

func (f *fill) load(ctx context.Context, old *entry) (*entry, error) {
	life, end := context.WithCancel(context.Background())
	defer func() {
		if f.own == nil {
			end()
		} else {
			context.AfterFunc(f.client, end)
		}
	}()
	c, asksAboutOld := f.prepare(old)
	var answer *httpcache.Answer
	began, rules := time.Now(), f.route.Cache.Rules
	c.by = began.Add(f.route.OriginTime)
	c.read = func(response *http.Response) (err error) {
		if httpcache.DropHopByHop(response.Header); response.Header["Date"] == nil {
			response.Header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
		}
		if f.revalidated = asksAboutOld && response.StatusCode == http.StatusNotModified; f.revalidated {
			_ = response.Body.Close() // it has none
			*response = *httpcache.Whole(old.Value.Status, old.Value.Updated(response.Header), old.Value.Body)
		}
		answer = rules.Judge(c.request.Header, response.StatusCode, response.Header, time.Since(began))
		isWhole := f.revalidated
		if answer != nil && isWhole {
			answer.Body = old.Value.Body
		} else if answer != nil && response.Trailer == nil {
			answer.Body, isWhole, err = gather(life, response, f.route.Cache.MaxBody)
		}
		if !isWhole {
			answer = nil
		}
		return err
	}
	response, err := f.route.askOrigin(ctx, life, &c)
	switch {
	case err != nil:
		return nil, err
	case answer != nil:
		fresh, keep := rules.Times(answer)
		return &entry{Value: answer, Fresh: tiers.Jitter(fresh), Keep: keep}, nil
	case isFailure(response.StatusCode):
		f.own = response
		return nil, sentError{statusError(response.StatusCode)}
	}
	f.own = response
	return unstorable(response.StatusCode, old), nil
}

// prepare asks for the whole answer, or whether the old one holds, in place of what the client asked.
func (f *fill) prepare(old *entry) (c call, asksAboutOld bool) {
	c = f.call
	switch {
	case old == nil:
		f.reason = "miss"
	case old.Value.Status == 0:
		f.reason = "miss"
		return c, false // it is likely to be the client's own again
	case old.IsFresh():
		f.reason = "request"
	default:
		f.reason = "stale"
	}
	c.request = c.request.Clone(context.Background())
	delete(c.request.Header, "If-None-Match")
	delete(c.request.Header, "If-Modified-Since")
	return c, old != nil && old.Value.Suits(c.request.Header) && old.Value.Ask(c.request.Header)
}

// unstorable replaces an old copy, unless the answer was about the caller and not the resource.
func unstorable(status int, old *entry) *entry {
	isAboutCaller := status >= http.StatusBadRequest && status != http.StatusNotFound && status != http.StatusGone
	if old != nil && (old.Value.Status == 0 && old.Age() < unstorableFor/2 || old.Value.Status != 0 && isAboutCaller) {
		return &entry{Value: &httpcache.Answer{}}
	}
	return &entry{Value: &httpcache.Answer{}, Keep: unstorableFor}
}

// gather reads a body that may be stored. If it is too large or too slow, the
// response is left with one that reads the same as it would have.
func gather(life context.Context, response *http.Response, most int64) (body []byte, isWhole bool, err error) {
	if response.ContentLength > most {
		return nil, false, nil
	} else if response.ContentLength >= 0 {
		defer response.Body.Close()
		body = make([]byte, response.ContentLength)
		_, err = io.ReadFull(response.Body, body)
		return body, true, err
	}
	rest := &chunks{next: make(chan []byte)}
	go rest.read(life, response.Body)
	patience := time.NewTimer(streamAfter)
	defer patience.Stop()
	for isQuick := true; isQuick && int64(len(body)) <= most; {
		select {
		case chunk, more := <-rest.next:
			if !more && errors.Is(rest.err, io.EOF) {
				return bytes.Clone(body), true, nil
			} else if !more {
				return nil, false, rest.err
			}
			body = append(body, chunk...)
		case <-patience.C:
			isQuick = false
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
		if c.unread, more = <-c.next; !more {
			return 0, c.err
		}
	}
	n := copy(b, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}
