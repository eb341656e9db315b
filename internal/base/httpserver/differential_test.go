package httpserver

import (
	"fmt"
	"hash/crc32"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// script is what a client does on one connection.
type script struct {
	text string
	// cuts are the offsets at which the text is split into writes, and pause is the time between them.
	cuts  []int
	pause time.Duration
	// hangsUp closes the client's side after the last write. Otherwise the client falls silent.
	hangsUp bool
}

// outcome is all that the handler and the client saw of a script.
type outcome struct {
	requests, responses  string
	answeredAt, closedAt time.Duration
}

// recordingHandler writes each request to the journal. The path chooses the response.
func recordingHandler(requests io.Writer) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(requests, "%q %q %q %s host=%q length=%d %q close=%v %q from %s to %v tls=%v\n", r.Method, r.RequestURI, r.URL, r.Proto, r.Host,
			r.ContentLength, r.TransferEncoding, r.Close, r.Header, r.RemoteAddr, r.Context().Value(http.LocalAddrContextKey), r.TLS)
		if r.URL.Path == "/unread" {
			http.Error(w, "no", http.StatusUnauthorized)
			return
		}
		if r.URL.Path == "/hurried" {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(10 * time.Second))
		}
		body, err := io.ReadAll(r.Body)
		fmt.Fprintf(requests, "body of %d bytes, sum %x, error %v, trailer %q\n", len(body), crc32.ChecksumIEEE(body), err, r.Trailer)
		switch r.URL.Path {
		case "/empty":
		case "/204", "/304":
			status, _ := strconv.Atoi(r.URL.Path[1:])
			w.WriteHeader(status)
			fmt.Fprintln(requests, fmt.Sprint(io.WriteString(w, "dropped")))
		case "/close":
			w.Header().Set("Connection", "close")
		case "/panic":
			fmt.Fprint(w, "dropped")
			panic("on purpose")
		case "/watch":
			r.Context().Done()
			time.Sleep(time.Millisecond)
		case "/headers":
			maps.Copy(w.Header(), http.Header{"Two": {"b", "a"}, "Empty": {""}, "Content-Type": nil, "Bad Name": {"x"}, "Broken": {"a\r\nInjected: b"}})
			w.WriteHeader(http.StatusTooManyRequests)
			fmt.Fprint(w, "slow down")
		case "/large":
			w.Header().Set("Content-Length", strconv.Itoa(maxPooledResponse+1))
			fmt.Fprint(w, strings.Repeat("x", maxPooledResponse+1))
		default:
			fmt.Fprint(w, "<html>")
			fmt.Fprintf(w, "%x", crc32.ChecksumIEEE(body))
		}
	}
}

var (
	responseHead = regexp.MustCompile(`HTTP/1\.[01] \d{3} [^\r]*\r\n([^\r]+\r\n)*`)
	date         = regexp.MustCompile(`Date: Sat, 01 Jan 2000 \d\d:\d\d:\d\d GMT`)
)

// normalize drops the differences that mean nothing: the date, and the order of headers with different names.
func normalize(responses string) string {
	return responseHead.ReplaceAllStringFunc(responses, func(head string) string {
		lines := slices.Collect(strings.Lines(date.ReplaceAllString(head, "Date: today")))
		slices.SortStableFunc(lines[1:], func(a, b string) int {
			return strings.Compare(strings.Split(a, ":")[0], strings.Split(b, ":")[0])
		})
		return strings.Join(lines, "")
	})
}

// play runs the script in fake time, until the server closes the connection.
func (s script) play(t *testing.T, wrap func(*http.Server) server) (o outcome) {
	var requests journal
	var responses []byte
	synctest.Test(t, func(t *testing.T) {
		c := runInMemory(t, wrap(standard(recordingHandler(&requests), io.Discard))).dial(t)
		began := time.Now()
		sent := make(chan struct{})
		go func() {
			defer close(sent)
			from := 0
			for i, to := range append(slices.Clone(s.cuts), len(s.text)) {
				if to > from {
					time.Sleep(time.Until(began.Add(time.Duration(i) * s.pause)))
					_, _ = io.WriteString(c, s.text[from:to]) // the server may have closed the connection
				}
				from = to
			}
			if s.hangsUp {
				_ = c.Conn.(pipe).CloseWrite()
			}
		}()
		for buffer := make([]byte, 4096); ; {
			n, err := c.Read(buffer)
			if err != nil {
				break
			}
			responses = append(responses, buffer[:n]...)
			o.answeredAt = time.Since(began)
		}
		o.closedAt = time.Since(began)
		<-sent
	})
	o.requests = requests.String()
	o.responses = normalize(string(responses))
	return o
}

// compare holds a Server to what net/http does with the script, and to when it does so.
func (s script) compare(t *testing.T) {
	t.Helper()
	want := s.play(t, func(s *http.Server) server { return s })
	got := s.play(t, func(s *http.Server) server { return New(s) })
	isOnTime := func(got, want time.Duration) bool { return (got - want).Abs() <= time.Second/2 }
	if got.requests != want.requests || got.responses != want.responses || !isOnTime(got.answeredAt, want.answeredAt) || !isOnTime(got.closedAt, want.closedAt) {
		const format = "requests %.600q\n     responses %.600q\n     answered at %v, closed at %v"
		t.Fatalf("%.300q, cut at %v with pauses of %v, hanging up: %v\ngot  "+format+"\nwant "+format, s.text, s.cuts, s.pause, s.hangsUp,
			got.requests, got.responses, got.answeredAt, got.closedAt, want.requests, want.responses, want.answeredAt, want.closedAt)
	}
}

// message builds a request for HTTP/1.1 with a Host.
func message(methodAndTarget, body string, headers ...string) string {
	return strings.Join(slices.Concat([]string{methodAndTarget + " HTTP/1.1", "Host: h"}, headers, []string{"", body}), "\r\n")
}

func shortSamples() map[string]string {
	samples := map[string]string{
		"nothing":                "",
		"GET":                    get,
		"POST":                   post,
		"a query":                message("GET /a%2Fb/../c?d=e&f#g", "", "X-A: 1", "x-a: 2", "Pragma: no-cache", "X-B:\t\xff "),
		"a folded header":        message("GET /", "", "X-A: 1", " 2", "\t", "X-B: 3"),
		"a folded first header":  "GET / HTTP/1.1\r\n Host: h\r\n\r\n",
		"bare LF":                strings.ReplaceAll(post, "\r", ""),
		"mixed line ends":        "GET / HTTP/1.1\nHost: h\r\n\nGET / HTTP/1.1\r\nHost: h\n\r\n",
		"bare CR":                strings.ReplaceAll(get, "\n", ""),
		"two CRs":                "GET / HTTP/1.1\r\nHost: h\r\n\r\r\n",
		"HTTP/0.9":               "GET /\r\n",
		"HTTP/1.0":               "GET / HTTP/1.0\r\n\r\n",
		"HTTP/1.0 kept alive":    "POST / HTTP/1.0\r\nHost: h\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\nx",
		"HTTP/1.2":               "GET / HTTP/1.2\r\nHost: h\r\n\r\n",
		"HTTP/2.0":               "GET / HTTP/2.0\r\nHost: h\r\n\r\n",
		"the HTTP/2 preface":     "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
		"an upgrade":             message("GET /", "", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"),
		"a TLS record":           "\x16\x03\x01\x00\x05\x01\n\x00\x01\x00",
		"one byte":               "G",
		"a lowercase method":     message("get /", ""),
		"a bad method":           message("G(T /", ""),
		"a bad escape":           message("GET /%zz", ""),
		"no target":              message("GET ", ""),
		"two slashes":            message("GET //other/a", ""),
		"an absolute target":     message("GET http://other/a", ""),
		"an absolute target too": "GET http://other/a HTTP/1.1\r\n\r\n",
		"OPTIONS *":              message("OPTIONS *", ""),
		"CONNECT":                message("CONNECT h:1", "") + message("CONNECT /", ""),
		"no Host":                "GET / HTTP/1.1\r\n\r\n",
		"an empty Host":          "GET / HTTP/1.1\r\nHost:\r\n\r\n",
		"a bad Host":             "GET / HTTP/1.1\r\nHost: a/b\r\n\r\n",
		"two Hosts":              message("GET /", "", "Host: h"),
		"a space in a name":      message("POST /", "x", "Content-Length : 1"),
		"no name":                message("GET /", "", ": x"),
		"no colon":               message("GET /", "", "X-A"),
		"a control character":    message("GET /", "", "X-A: \x00") + message("GET /", "", "X-A: \x7f"),
		"close":                  message("GET /", "", "Connection: close"),
		"close in a list":        message("GET /", "", "Connection: keep-alive", "Connection: x,CLOSE"),
		"close after a space":    message("GET /", "", "Connection: x close"),
		"chunked":                chunked,
		"a trailer":              message("POST /", "1;x\r\na\r\n0\r\nX-A: 1\r\n\r\n", "Transfer-Encoding: chunked", "Trailer: X-A"),
		"a trailer unchunked":    message("POST /", "a", "Content-Length: 1", "Trailer: X-A"),
		"a bad chunk":            message("POST /", "z\r\n", "Transfer-Encoding: chunked"),
		"chunked with a length":  message("POST /", "0\r\n\r\n", "Content-Length: 3", "Transfer-Encoding: chunked"),
		"an unknown encoding":    message("POST /", "", "Transfer-Encoding: identity"),
		"an empty encoding":      message("POST /", "", "Transfer-Encoding:"),
		"Expect":                 message("POST /", "x", "Expect: 100-continue", "Content-Length: 1"),
		"Expect, unread":         message("POST /unread", "", "Expect: 100-continue", "Content-Length: 1"),
		"an unknown Expect":      message("GET /", "", "Expect: more"),
		"equal lengths":          message("POST /", "x", "Content-Length: 1", "Content-Length: 1"),
		"conflicting lengths":    message("POST /", "xy", "Content-Length: 1", "Content-Length: 2"),
		"a request in a body":    message("GET /unread", get, fmt.Sprint("Content-Length: ", len(get))),
		"HEAD with a body":       message("HEAD /", "x", "Content-Length: 1"),
		"a body with no length":  message("POST /", "hello"),
		"a body cut short":       post[:len(post)-1],
		"a hurried body":         message("POST /hurried", "x", "Content-Length: 999"),
		"a body never sent":      message("POST /unread", "", "Content-Length: 999"),
		"a last body never sent": message("POST /unread", "", "Content-Length: 999", "Connection: close"),
		"a leading CRLF":         "\r\n" + get,
		"CRLF after a GET":       get + "\r\n",
		"CRLF after a POST":      post + "\r\n",
		"two CRLFs after a POST": post + "\r\n\r\n",
		"five LFs after a POST":  post + "\n\n\n\n\n",
	}
	for _, length := range []string{"0", "01", "-1", "+1", "1, 1", "0x1", "", "9223372036854775807", "9223372036854775808"} {
		samples["the length "+length] = message("POST /", "x", "Content-Length: "+length)
	}
	for _, path := range []string{"/", "/empty", "/204", "/304", "/close", "/panic", "/watch", "/headers", "/unread"} {
		samples["GET "+path] = message("GET "+path, "")
		samples["HEAD "+path] = message("HEAD "+path, "")
	}
	return samples
}

func longSamples() map[string]string {
	samples := map[string]string{"a large response": message("GET /large", "") + message("HEAD /large", ""), "a long pipeline": strings.Repeat(post, 200)}
	bare := len(message("GET /", "", "X-A: "))
	for _, size := range []int{firstBufferSize, firstBufferSize + 1, maxHeadSize, maxHeadSize + 1, 100 << 10} {
		samples[fmt.Sprint("a head of ", size)] = message("GET /", "", "X-A: "+strings.Repeat("a", size-bare))
	}
	for _, size := range []int{firstBufferSize, maxBodySize, maxBodySize + 1, 300 << 10} {
		for _, path := range []string{"/", "/unread"} {
			samples[fmt.Sprint("a body of ", size, " to ", path)] = message("POST "+path, strings.Repeat("1234567", size)[:size], fmt.Sprint("Content-Length: ", size))
		}
	}
	return samples
}

func TestEverySampleIsServedAsByNetHTTP(t *testing.T) {
	samples := shortSamples()
	maps.Copy(samples, longSamples())
	for name, text := range samples {
		t.Run(name, func(t *testing.T) {
			script{text: text}.compare(t)
			script{text: text, hangsUp: true}.compare(t)
			script{text: get + text + post}.compare(t)
			script{text: post + text, cuts: []int{len(post)}, pause: time.Second, hangsUp: true}.compare(t)
		})
	}
}

func TestRequestsMayBeSplitOrCutShortAnywhere(t *testing.T) {
	text := post + "\r\n" + "GET /watch HTTP/1.1\nHost: h\n\n" + get + chunked
	var everywhere []int
	for at := 1; at < len(text); at++ {
		script{text: text, cuts: []int{at}}.compare(t)
		script{text: text, cuts: []int{at}, pause: time.Second}.compare(t)
		script{text: text[:at]}.compare(t)
		script{text: text[:at], hangsUp: true}.compare(t)
		everywhere = append(everywhere, at)
	}
	script{text: text, cuts: everywhere}.compare(t)
}

// scriptOf splits the text in up to four writes. The first is never empty, since the time before a
// connection's first byte does not count against a request that is handed over.
func scriptOf(text string, seed uint64) script {
	random := rand.New(rand.NewPCG(seed, 0))
	s := script{text: text, pause: time.Duration(random.IntN(2)) * time.Second, hangsUp: random.IntN(2) == 0}
	for range min(random.IntN(4), len(text)) {
		s.cuts = append(s.cuts, 1+random.IntN(len(text)))
	}
	slices.Sort(s.cuts)
	return s
}

func sorted(samples map[string]string) []string { return slices.Sorted(maps.Values(samples)) }

func TestRandomPipelinesAreServedAsByNetHTTP(t *testing.T) {
	samples := sorted(shortSamples())
	ordinary := []string{get, post, post + "\r\n", message("GET /watch", ""), message("HEAD /headers", "")}
	random := rand.New(rand.NewPCG(1, 1))
	for range 300 {
		var text string
		for range 1 + random.IntN(3) {
			text += ordinary[random.IntN(len(ordinary))] + samples[random.IntN(len(samples))]
		}
		scriptOf(text, random.Uint64()).compare(t)
	}
}

func FuzzServesAsNetHTTP(f *testing.F) {
	for i, text := range sorted(shortSamples()) {
		f.Add(text+get, uint64(i))
	}
	f.Fuzz(func(t *testing.T, text string, seed uint64) {
		// Within 4 KiB of its limit on a head, net/http's answer depends on how the bytes were read.
		if len(text) <= 64<<10 {
			scriptOf(text, seed).compare(t)
		}
	})
}
