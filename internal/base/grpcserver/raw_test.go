package grpcserver

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/weirhq/weir/internal/testenv"
)

// duplex is one end of a connection in memory, whose directions close apart as TCP's do. It has no
// buffer, so a write blocks until the other end has read it all.
type duplex struct {
	net.Conn
	out net.Conn
}

func newDuplex() (near, far *duplex) {
	a, b := net.Pipe()
	c, d := net.Pipe()
	return &duplex{a, c}, &duplex{d, b}
}

func (d *duplex) Write(p []byte) (int, error) { return d.out.Write(p) }
func (d *duplex) CloseWrite() error           { return d.out.Close() }
func (d *duplex) Close() error                { return errors.Join(d.Conn.Close(), d.out.Close()) }

func (d *duplex) SetWriteDeadline(t time.Time) error { return d.out.SetWriteDeadline(t) }

func (d *duplex) SetReadDeadline(t time.Time) error {
	_ = d.Conn.SetReadDeadline(t) // unlike TCP, a pipe fails here once the other end has stopped writing
	return nil
}

func (d *duplex) SetDeadline(t time.Time) error {
	return errors.Join(d.SetReadDeadline(t), d.SetWriteDeadline(t))
}

// reply is what the server has sent on one stream.
type reply struct {
	// fields has the headers and the trailers.
	fields  map[string]string
	data    []byte
	isEnded bool
	resets  []http2.ErrCode
	// window is the sum of the server's window updates.
	window int
}

// String returns "open", or the HTTP and gRPC statuses, and then any resets.
func (r *reply) String() string {
	switch {
	case r.isEnded && r.resets != nil:
		return fmt.Sprint(r.fields[":status"], " ", r.fields["grpc-status"], " ", r.resets)
	case r.isEnded:
		return r.fields[":status"] + " " + r.fields["grpc-status"]
	case r.resets != nil:
		return fmt.Sprint(r.resets)
	}
	return "open"
}

// rawClient sends any frames, in a simulation. It gathers them until flush, and records what the
// server sends. It answers nothing by itself.
type rawClient struct {
	*http2.Framer
	t       *testing.T
	socket  *duplex
	conn    *conn
	pending bytes.Buffer
	writes  chan []byte
	encoder *hpack.Encoder
	block   bytes.Buffer
	lastID  uint32

	// paused passes the reader a channel, which holds the reader until it is closed.
	paused   chan chan struct{}
	decoder  *hpack.Decoder
	replies  map[uint32]*reply
	settings map[http2.SettingID]uint32
	// goAways has the last stream and the code of each GOAWAY.
	goAways  []string
	pings    [][8]byte
	pingAcks int
	// isShut says that the server has closed its side.
	isShut bool
}

func newRawClient(t *testing.T, socket *duplex) *rawClient {
	c := &rawClient{t: t, socket: socket, writes: make(chan []byte, 64), paused: make(chan chan struct{}, 1), decoder: hpack.NewDecoder(4096, nil), replies: map[uint32]*reply{}, settings: map[http2.SettingID]uint32{}}
	c.Framer = http2.NewFramer(&c.pending, nil)
	c.AllowIllegalWrites = true
	c.encoder = hpack.NewEncoder(&c.block)
	go c.read()
	go func() {
		for frames := range c.writes {
			_, _ = socket.Write(frames)
		}
	}()
	t.Cleanup(func() {
		close(c.writes)
		_ = socket.Close()
	})
	return c
}

// accept returns a client that has sent nothing yet.
func (r *rig) accept() *rawClient {
	near, far := newDuplex()
	r.acceptor.Start(far)
	c := newRawClient(r.t, near)
	for _, candidate := range r.acceptor.Conns() {
		if candidate.tcp == net.Conn(far) {
			c.conn = candidate
			r.seen.Store(candidate, nil)
		}
	}
	synctest.Wait()
	return c
}

// connect returns a client that has sent its preface and these settings.
func (r *rig) connect(settings ...http2.Setting) *rawClient {
	c := r.accept()
	c.greet(settings...)
	c.flush()
	return c
}

// connectWide returns a client whose windows never hold a response back.
func (r *rig) connectWide() *rawClient {
	c := r.connect(initialWindow(1 << 30))
	_ = c.WriteWindowUpdate(0, 1<<30)
	return c
}

func initialWindow(size uint32) http2.Setting {
	return http2.Setting{ID: http2.SettingInitialWindowSize, Val: size}
}

func (c *rawClient) greet(settings ...http2.Setting) {
	c.pending.WriteString(http2.ClientPreface)
	_ = c.WriteSettings(settings...)
}

func (c *rawClient) read() {
	framer := http2.NewFramer(nil, c.socket)
	framer.ReadMetaHeaders = c.decoder
	framer.SetMaxReadFrameSize(16 << 10)
	for {
		frame, err := framer.ReadFrame()
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.ErrClosedPipe) {
			recording.Lock()
			defer recording.Unlock()
			c.isShut = true
			return
		}
		if err != nil {
			c.t.Errorf("the server sent a bad frame: %v: %v", err, framer.ErrorDetail())
			return
		}
		select {
		case resumed := <-c.paused:
			<-resumed
		default:
		}
		c.record(frame)
	}
}

func (c *rawClient) record(frame http2.Frame) {
	recording.Lock()
	defer recording.Unlock()
	r := c.reply(frame.Header().StreamID)
	extend := func(ends bool) {
		if r.isEnded || r.resets != nil {
			c.t.Errorf("the server sent %v on a stream that it had closed", frame.Header())
		}
		r.isEnded = ends
	}
	switch f := frame.(type) {
	case *http2.MetaHeadersFrame:
		extend(f.StreamEnded())
		for _, field := range f.Fields {
			r.fields[field.Name] = field.Value
		}
	case *http2.DataFrame:
		extend(f.StreamEnded())
		r.data = append(r.data, f.Data()...)
	case *http2.RSTStreamFrame:
		r.resets = append(r.resets, f.ErrCode)
	case *http2.WindowUpdateFrame:
		r.window += int(f.Increment)
	case *http2.SettingsFrame:
		for i := range f.NumSettings() {
			c.settings[f.Setting(i).ID] = f.Setting(i).Val
		}
	case *http2.GoAwayFrame:
		c.goAways = append(c.goAways, fmt.Sprint(f.LastStreamID, " ", f.ErrCode))
	case *http2.PingFrame:
		if f.IsAck() {
			c.pingAcks++
		} else {
			c.pings = append(c.pings, f.Data)
		}
	}
}

// stopReading has the client read one more frame, and then nothing until resume is called.
func (c *rawClient) stopReading() (resume func()) {
	resumed := make(chan struct{})
	c.paused <- resumed
	return func() {
		close(resumed)
		synctest.Wait()
	}
}

func (c *rawClient) reply(id uint32) *reply {
	if c.replies[id] == nil {
		c.replies[id] = &reply{fields: map[string]string{}}
	}
	return c.replies[id]
}

// flush sends the gathered frames in one write, and waits until the server has done all it can.
func (c *rawClient) flush() {
	if c.pending.Len() > 0 {
		c.writes <- bytes.Clone(c.pending.Bytes())
		c.pending.Reset()
	}
	synctest.Wait()
}

// callFields returns the names and values of a valid call's headers, followed by extra.
func callFields(path string, extra ...string) []string {
	return append([]string{":method", "POST", ":scheme", "http", ":path", path, ":authority", "weir", "content-type", "application/grpc", "te", "trailers"}, extra...)
}

func (c *rawClient) encode(fields []string) []byte {
	c.block.Reset()
	for pair := range slices.Chunk(fields, 2) {
		_ = c.encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	return c.block.Bytes()
}

// writeBlock writes a header block in frames of at most that size.
func (c *rawClient) writeBlock(id uint32, ends bool, frameSize int, fields []string) {
	parts := slices.Collect(slices.Chunk(c.encode(fields), frameSize))
	_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: parts[0], EndStream: ends, EndHeaders: len(parts) == 1})
	for i := 1; i < len(parts); i++ {
		_ = c.WriteContinuation(id, i == len(parts)-1, parts[i])
	}
}

func (c *rawClient) nextID() uint32 {
	c.lastID = (c.lastID + 1) | 1
	return c.lastID
}

// open writes the headers of a call.
func (c *rawClient) open(path string, extra ...string) (id uint32) {
	id = c.nextID()
	c.writeBlock(id, false, 16<<10, callFields(path, extra...))
	return id
}

// send writes data in frames of the largest size.
func (c *rawClient) send(id uint32, ends bool, data []byte) {
	for len(data) > 16<<10 {
		_ = c.WriteData(id, false, data[:16<<10])
		data = data[16<<10:]
	}
	_ = c.WriteData(id, ends, data)
}

var hello = framed([]byte("hello"))

// call writes a whole call whose message is hello.
func (c *rawClient) call(path string, extra ...string) (id uint32) {
	id = c.open(path, extra...)
	c.send(id, true, hello)
	return id
}

// expect flushes, and checks the state of a stream as reply.String gives it.
func (c *rawClient) expect(id uint32, want string) {
	c.t.Helper()
	c.flush()
	testenv.Equal(c.t, fmt.Sprint("stream ", id), c.reply(id).String(), want)
}

// expectData flushes, and checks all the data that a stream has received.
func (c *rawClient) expectData(id uint32, want []byte) {
	c.t.Helper()
	c.flush()
	if got := c.reply(id).data; !bytes.Equal(got, want) {
		c.t.Errorf("stream %d: got %d bytes %.20q, want %d bytes %.20q", id, len(got), got, len(want), want)
	}
}

// expectGoAways flushes, and checks the GOAWAY frames so far.
func (c *rawClient) expectGoAways(want ...string) {
	c.t.Helper()
	c.flush()
	testenv.EqualText(c.t, "the GOAWAY frames", c.goAways, want)
}

// expectUsable checks that a call succeeds on the connection.
func (c *rawClient) expectUsable() {
	c.t.Helper()
	id := c.call(batchPath)
	_ = c.WriteWindowUpdate(id, 100)
	_ = c.WriteWindowUpdate(0, 100)
	c.expect(id, "200 0")
	c.expectData(id, hello)
	c.expectGoAways()
}
