package grpcserver

import (
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"

	"github.com/weirhq/weir/internal/testenv"
)

// comparedSize is the size of the largest message in these tests.
const comparedSize = 20_000

// request is what one stream sends.
type request struct {
	fields []string
	body   []byte
	// The rest says how the request is cut into frames.
	headerFrame, dataFrame, padding int
	endsApart                       bool
}

func newRequest(path string) *request {
	return &request{fields: callFields(path), body: hello, headerFrame: 16 << 10, dataFrame: 16_000}
}

func (r *request) add(name, value string) { r.fields = append(r.fields, name, value) }

// set changes a header, or removes it if value is "-".
func (r *request) set(name, value string) {
	if at := slices.Index(r.fields, name); at >= 0 && value == "-" {
		r.fields = slices.Delete(r.fields, at, at+2)
	} else if at >= 0 {
		r.fields[at+1] = value
	} else if value != "-" {
		r.add(name, value)
	}
}

func (r *request) write(c *rawClient) (id uint32) {
	id = c.nextID()
	c.writeBlock(id, len(r.body) == 0 && !r.endsApart, r.headerFrame, r.fields)
	parts := slices.Collect(slices.Chunk(r.body, r.dataFrame))
	if r.endsApart {
		parts = append(parts, nil)
	}
	for i, part := range parts {
		var padding []byte
		if r.padding > 0 {
			padding = make([]byte, r.padding)
		}
		_ = c.WriteDataPadded(id, i == len(parts)-1, part, padding)
	}
	return id
}

// exchange sends a request, and describes all that a client can learn from the response.
func exchange(c *rawClient, r *request) (outcome string) {
	id := r.write(c)
	_ = c.WriteWindowUpdate(0, 1<<18)
	c.flush()
	pass(10 * time.Second)
	got := c.reply(id)
	delete(c.replies, id)
	if !got.isEnded {
		return fmt.Sprint("reset ", got.resets[:min(len(got.resets), 1)], c.goAways)
	}
	outcome = got.fields[":status"] + " " + got.fields["grpc-status"]
	// Each server has its own words for a request that breaks the protocol, and only this one repeats
	// them in a body for a client that does not speak gRPC.
	if outcome == "415 3" {
		return outcome
	}
	if got.fields["grpc-status"] != "13" && got.fields["grpc-message"] != "" {
		outcome += fmt.Sprintf(" %q", testenv.Must[string](c.t)(url.PathUnescape(got.fields["grpc-message"])))
	}
	for data := got.data; len(data) > 0; {
		size := prefixSize + binary.BigEndian.Uint32(data[1:])
		content := data[prefixSize:size]
		// Only grpc-go compresses the response to a compressed request.
		if data[0] == 1 {
			content = testenv.Must[[]byte](c.t)(io.ReadAll(testenv.Must[*gzip.Reader](c.t)(gzip.NewReader(bytes.NewReader(content)))))
		}
		outcome += fmt.Sprintf(" (%d bytes %.4x)", len(content), sha256.Sum256(content))
		data = data[size:]
	}
	return outcome
}

// memoryListener accepts the connections that are sent to it.
type memoryListener chan net.Conn

func (l memoryListener) Addr() net.Addr { return &net.UnixAddr{} }

func (l memoryListener) Close() error {
	close(l)
	return nil
}

func (l memoryListener) Accept() (net.Conn, error) {
	if socket, ok := <-l; ok {
		return socket, nil
	}
	return nil, net.ErrClosed
}

// compare runs a test with one connection to grpc-go's server and one to this one, which both have the
// test service.
func compare(t *testing.T, test func(t *testing.T, reference, own *rawClient)) {
	simulate(t, Options{MaxMessageSize: comparedSize}, func(t *testing.T, r *rig) {
		server := grpc.NewServer(grpc.MaxRecvMsgSize(comparedSize), grpc.MaxHeaderListSize(maxHeaderSize), grpc.StaticStreamWindowSize(1<<20), grpc.StaticConnWindowSize(1<<20))
		server.RegisterService(echoService("Unary", "Batch"), nil)
		listener := make(memoryListener)
		go server.Serve(listener) //nolint:errcheck // it fails only once it is stopped
		defer server.Stop()
		near, far := newDuplex()
		listener <- far
		reference := newRawClient(t, near)
		reference.greet(initialWindow(1 << 20))
		test(t, reference, r.connect(initialWindow(1<<20)))
		r.expectIdle()
	})
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

// validRequest returns a request that both servers pass to the service.
func validRequest(random *rand.Rand) *request {
	path := pick(random, batchPath, batchPath, unaryPath, twicePath, chatPath)
	r := newRequest(path)
	r.set("content-type", pick(random, "application/grpc", "application/grpc+proto", "application/grpc;a=b", "application/grpc+"))
	r.set("te", pick(random, "trailers", "-"))
	r.set("host", pick(random, "-", "other"))
	r.set("grpc-timeout", pick(random, "-", "1H", "99999999H", "2M", "30S", "20000m", "99999999u", "1n"))
	r.set("user-agent", pick(random, "-", "test/1"))
	r.set("grpc-accept-encoding", pick(random, "-", "gzip, deflate"))
	r.set("size", pick(random, "-", "-", "-", "0", "40000"))
	for range random.IntN(3) {
		r.add("note-bin", pick(random, base64.StdEncoding, base64.RawStdEncoding).EncodeToString(pattern(random.IntN(9))))
	}
	encoding := pick(random, "-", "-", "identity", "gzip")
	r.set("grpc-encoding", encoding)
	count := 1
	if path == chatPath {
		count = random.IntN(4)
	}
	r.body = nil
	for range count {
		message := framed(pattern(pick(random, 0, 1, random.IntN(300), random.IntN(300), random.IntN(comparedSize-4), comparedSize-4)))
		if encoding == "gzip" && random.IntN(3) > 0 {
			message = compressed(message)
		}
		r.body = append(r.body, message...)
	}
	r.padding = pick(random, 0, 0, 1, 255)
	r.endsApart = random.IntN(3) == 0
	r.dataFrame = max(pick(random, 1, 3, 16_000, 16_000), len(r.body)/20)
	r.headerFrame = pick(random, 40, 16<<10)
	return r
}

// changes lists what may be done to a valid request.
func changes(random *rand.Rand) map[string]func(r *request) {
	set := func(name string, values ...string) func(*request) {
		return func(r *request) { r.set(name, pick(random, values...)) }
	}
	zipped := compressed(hello)
	return map[string]func(r *request){
		"nothing":        func(*request) {},
		"method":         set(":method", "GET", "PUT", "post", "HEAD"),
		"path":           set(":path", "/test.Echo/Missing", "/other.Service/Batch", "/test.Echo/", "/test.Echo", "/", "//", "/a/b/c", "test.Echo/Batch", batchPath+"?a=b", "/test.echo/batch", "/é/%"),
		"authority":      set(":authority", "-"),
		"content type":   set("content-type", "-", "", "application/json", "application/grpc-web", "Application/GRPC", "application/grp"),
		"timeout":        set("grpc-timeout", "", "1", "S", "1s", "-1S", "+1S", "1.5S", "123456789S", "1 S", "0S", "00000000n"),
		"encoding":       set("grpc-encoding", "deflate", "GZIP", "snappy"),
		"connection":     set("connection", "keep-alive"),
		"bad name":       func(r *request) { r.add(pick(random, "Upper", "a b", "", "é"), "1") },
		"bad value":      set("note", "a\nb", "a\x00", "\r"),
		"bad binary":     set("note-bin", "!", "A", "AA,AA"),
		"two hosts":      func(r *request) { r.fields = append(r.fields, "host", "a", "host", "b") },
		"late pseudo":    func(r *request) { r.fields = slices.Concat(r.fields[2:], r.fields[:2]) },
		"repeated":       func(r *request) { r.fields = slices.Concat(r.fields[2*random.IntN(4):][:2], r.fields) },
		"unknown pseudo": func(r *request) { r.fields = append([]string{pick(random, ":other", ":status"), "200"}, r.fields...) },
		"large headers": func(r *request) {
			r.headerFrame = 16 << 10
			for range pick(random, 19, 24) {
				r.add("filler", strings.Repeat("x", 3000))
			}
		},
		"an error": func(r *request) {
			r.add("fail-bin", base64.StdEncoding.EncodeToString([]byte(pick(random, "", "plain", "50% é\n", " a ", "a\xffb"))))
		},
		"a handler that outlasts the deadline": func(r *request) {
			r.set("grpc-timeout", pick(random, "1S", "20m"))
			r.add("sleep", "5s")
		},
		"no message":   func(r *request) { r.body = nil },
		"two messages": func(r *request) { r.body = slices.Concat(hello, hello) },
		"cut short":    func(r *request) { r.body = hello[:1+random.IntN(len(hello)-1)] },
		"not protobuf": func(r *request) { r.body = withPrefix(0, []byte{0xff}) },
		"format":       func(r *request) { r.body = withPrefix(pick[byte](random, 2, 0x80), hello[prefixSize:]) },
		"too large": func(r *request) {
			r.body = pick(random, framed(pattern(comparedSize-3)), []byte("\x00\xff\xff\xff\xff"), []byte("\x01\x00\x10\x00\x00"))
			r.dataFrame = 16_000
		},
		"undeclared compression": func(r *request) {
			r.set("grpc-encoding", pick(random, "-", "identity", ""))
			r.body = zipped
		},
		"bad compression": func(r *request) {
			r.set("grpc-encoding", "gzip")
			r.body = pick(random, withPrefix(1, nil), withPrefix(1, hello), withPrefix(1, zipped[prefixSize:len(zipped)-1]), compressed(framed(make([]byte, comparedSize-3))))
		},
	}
}

func TestAnswersAgreeWithGRPCGo(t *testing.T) {
	compare(t, func(t *testing.T, reference, own *rawClient) {
		random := rand.New(rand.NewPCG(1, 2))
		all := changes(random)
		statuses := map[string]bool{}
		for round := range 40 {
			for _, name := range slices.Sorted(maps.Keys(all)) {
				r := validRequest(random)
				all[name](r)
				want, got := exchange(reference, r), exchange(own, r)
				if got != want {
					t.Errorf("round %d, %s: %.40q with %d bytes\ngot  %s\nwant %s", round, name, r.fields, len(r.body), got, want)
				}
				statuses[strings.Join(strings.Fields(got)[:2], " ")] = true
			}
		}
		testenv.EqualText(t, "the outcomes that occurred", slices.Sorted(maps.Keys(statuses)),
			"[200 0 200 12 200 13 200 4 200 5 200 8 400 13 405 13 415 3 reset [CANCEL] reset [FRAME_SIZE_ERROR] reset [PROTOCOL_ERROR]]")
	})
}

// These and the two in exchange are all the differences that are meant.
func TestDeliberateDifferencesFromGRPCGo(t *testing.T) {
	const served, malformed = "200 0", "reset [PROTOCOL_ERROR]"
	compare(t, func(t *testing.T, reference, own *rawClient) {
		for _, c := range []struct {
			reason         string
			fields         []string
			reference, own string
		}{
			{"HTTP/2 calls the request malformed", []string{":scheme", "-"}, served, malformed},
			{"HTTP/2 calls the request malformed", []string{":method", "-"}, "405 13", malformed},
			{"HTTP/2 calls the request malformed", []string{":path", "-"}, "200 12", malformed},
			{"HTTP/2 calls the request malformed", []string{"te", "gzip"}, served, malformed},
			{"HTTP/2 calls the request malformed", []string{"transfer-encoding", "chunked"}, served, malformed},
			{"HTTP/2 calls the request malformed", []string{"content-length", "1"}, served, malformed},
			{"an empty :authority names no host", []string{":authority", ""}, served, "400 13"},
			{"a value that no handler sees is not worth a scan on every call", []string{":authority", "a\x00"}, malformed, served},
			{"a call has no timer of its own, so a response before the next sweep is sent", []string{"grpc-timeout", "10m", "sleep", "20ms"}, "reset [CANCEL]", served},
		} {
			r := newRequest(batchPath)
			for pair := range slices.Chunk(c.fields, 2) {
				r.set(pair[0], pair[1])
			}
			theirs, ours := exchange(reference, r), exchange(own, r)
			if !strings.HasPrefix(theirs, c.reference) || !strings.HasPrefix(ours, c.own) {
				t.Errorf("%q (%s): got %s and %s, want %s and %s", c.fields, c.reason, theirs, ours, c.reference, c.own)
			}
		}
	})
}
