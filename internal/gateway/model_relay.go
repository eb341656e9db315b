package gateway

import (
	"compress/gzip"
	"errors"
	"io"
	"maps"
	"net/http"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/llm"
)

// streamBuffer is small, since a stream keeps it for as long as it is open.
const streamBuffer = 2 << 10

// relay settles before the client has the answer's end, so that its next call meets the true count.
func (m *modelCall) relay(response *http.Response) {
	header := m.w.Header()
	maps.Copy(header, m.quota)
	m.labelSource(header)
	if m.held != nil {
		header[modelHeader] = []string{escape(m.held.model, "%")}
		if tokens := m.held.cap.Tokens; tokens > 0 {
			header[capHeader] = []string{strconv.FormatInt(tokens, 10)}
		}
	}
	httpcache.DropHopByHop(response.Header)
	if m.cause != nil {
		markDegraded(response.Header)
	}
	m.tidyHeader(response)
	m.watchClient(response)
	defer response.Body.Close()
	for name, values := range response.Header {
		header[name] = append(header[name], values...)
	}
	kind := strings.ToLower(header.Get("Content-Type"))
	coding := strings.ToLower(header.Get("Content-Encoding"))
	isReadable := coding == "" || coding == "identity" || coding == "gzip"
	var err error
	switch status := response.StatusCode; {
	case m.held == nil || status >= http.StatusMultipleChoices:
		m.refund(status)
		m.w.WriteHeader(status)
		_, err = io.Copy(m.w, response.Body)
	case !isReadable:
		// There is no telling which bytes are the last, and the usage is known already.
		m.held.record(m.held.estimate.Bill, false)
		m.w.WriteHeader(status)
		_, err = io.Copy(flushing{m.w}, response.Body)
		m.settleAsReserved(status)
	case strings.HasPrefix(kind, "text/event-stream") || m.request.Stream && !strings.Contains(kind, "/json"):
		err = m.relayStream(response, coding == "gzip")
	default:
		err = m.relayReply(response, coding == "gzip")
	}
	if err != nil {
		_ = http.NewResponseController(m.w).Flush() // what did come is the client's
		panic(http.ErrAbortHandler)
	}
}

// flushing passes each write on at once.
type flushing struct{ w http.ResponseWriter }

func (f flushing) Write(b []byte) (int, error) {
	n, err := f.w.Write(b)
	if err == nil {
		err = http.NewResponseController(f.w).Flush()
	}
	return n, err
}

// relayStream reads on after a failed write, since awaitUsage says when to stop.
func (m *modelCall) relayStream(response *http.Response, isGzip bool) (err error) {
	stream := m.route.tokenizer.NewStream(m.request.LacksUsage)
	client := flushing{m.w}
	body := io.Reader(response.Body)
	held := m.held
	stream.WatchFor(held.upstream.Secrets)
	delete(m.w.Header(), "Content-Length")
	delete(m.w.Header(), "Content-Encoding")
	m.w.WriteHeader(response.StatusCode)
	_, _ = client.Write(nil)
	if isGzip {
		body, err = gzip.NewReader(body)
	}
	for buffer := make([]byte, streamBuffer); err == nil; {
		var n int
		n, err = body.Read(buffer)
		passed := stream.Pass(buffer[:n])
		if stream.HasSaidSecret() {
			m.settleStream(stream, false, response.StatusCode)
			return errBadAnswer
		}
		m.setPatience(stream)
		if stream.HasEnded() {
			m.settleStream(stream, true, response.StatusCode)
		}
		if len(passed) > 0 {
			_, _ = client.Write(passed)
		}
	}
	rest := stream.End()
	if stream.HasSaidSecret() {
		rest = nil
	}
	isWhole := errors.Is(err, io.EOF)
	if m.held != nil {
		m.settleStream(stream, isWhole, response.StatusCode)
	} else {
		m.chargeSequel(held, stream.Meter)
	}
	_, _ = m.w.Write(rest)
	if isWhole {
		return nil
	}
	return err
}

// settleStream does so once. isWhole says that the provider has ended the stream in order.
func (m *modelCall) settleStream(stream *llm.Stream, isWhole bool, status int) {
	if m.held == nil {
		return
	}
	bill, isReported := stream.Bill(m.request, m.input())
	isAbandoned := !isWhole && m.in.Context().Err() != nil
	switch {
	// Some servers report the usage so far with each chunk.
	case isReported && (!isAbandoned || stream.IsEnding()):
		m.learn(stream.Meter, bill)
		m.settle(chargeOf(bill), true, status)
	case stream.IsForeign() || isWhole && !stream.HasText() && !stream.HasFailed():
		m.settleAsReserved(status)
	case isAbandoned:
		m.settleAbandoned(stream.Meter, status)
	default:
		m.settle(chargeOf(bill), false, status)
	}
}

// relayReply passes it on as it came, compressed or not, while the meter reads it.
func (m *modelCall) relayReply(response *http.Response, isGzip bool) error {
	m.patience.Store(max(m.patience.Load(), int64(endingTime)))
	m.w.WriteHeader(response.StatusCode)
	meter := m.route.tokenizer.NewMeter()
	tee := &lateTee{from: response.Body, to: m.w}
	isWhole := false
	if !isGzip {
		isWhole = meter.ReadReply(tee)
	} else if plain, err := gzip.NewReader(tee); err == nil {
		isWhole = meter.ReadReply(plain)
	}
	switch bill, isReported := meter.Bill(m.request, m.input()); {
	case isReported:
		m.learn(meter, bill)
		m.settle(chargeOf(bill), true, response.StatusCode)
	case isWhole && meter.HasText():
		m.settle(chargeOf(bill), false, response.StatusCode)
	default:
		// The provider has generated all of a reply that is cut short or is not understood.
		m.settleAsReserved(response.StatusCode)
	}
	_, _ = m.w.Write(tee.last)
	if tee.err == nil {
		_, tee.err = io.Copy(m.w, response.Body)
	}
	if errors.Is(tee.err, io.EOF) {
		return nil
	}
	return tee.err
}

// lateTee writes what was read only when there is more, and keeps the last part back.
type lateTee struct {
	from io.Reader
	to   io.Writer
	last []byte
	err  error
}

func (t *lateTee) Read(b []byte) (n int, err error) {
	if t.err != nil {
		return 0, t.err
	}
	n, t.err = t.from.Read(b)
	if n > 0 {
		_, _ = t.to.Write(t.last) // the usage is wanted even if the client has gone
		t.last = append(t.last[:0], b[:n]...)
	}
	return n, t.err
}
