package gateway

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weirhq/weir/internal/gateway/config"
)

// useOwnUpstream gives the listener of an upstream that speaks HTTP/2 and takes every request.
func (r *rig) useOwnUpstream(settings string) net.Listener {
	listener, err := new(net.ListenConfig).Listen(r.Context(), "tcp", "127.0.0.1:0")
	r.check(err)
	r.Cleanup(func() { _ = listener.Close() })
	config, err := config.Parse("", fmt.Appendf(nil, "upstreams: {u: {url: 'http://%s', http2: true, %s}}\nroutes: [{upstream: u}]", listener.Addr(), settings))
	r.check(err)
	r.check(r.Load(config))
	return listener
}

func resetEveryStream(conn net.Conn, requests *atomic.Int64) {
	defer conn.Close()
	_, _ = io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
	framer := http2.NewFramer(conn, conn)
	for err := framer.WriteSettings(); err == nil; {
		var frame http2.Frame
		frame, err = framer.ReadFrame()
		if err == nil && frame.Header().Type == http2.FrameHeaders {
			requests.Add(1)
			err = framer.WriteRSTStream(frame.Header().StreamID, http2.ErrCodeProtocol)
		}
	}
}

func TestAResetStreamIsNotSentAgain(t *testing.T) {
	r := newRig(t, "", `{upstream: shop}`, "")
	var requests atomic.Int64
	listener := r.useOwnUpstream("timeout: 5s")
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go resetEveryStream(conn, &requests)
		}
	}()
	r.expect("with a body", fmt.Sprint(r.do(r.request("POST /", strings.NewReader("pay"))), " ", requests.Swap(0)), "503 error unreachable 1")
	r.expect("with none", fmt.Sprint(r.send("DELETE /"), " ", requests.Swap(0)), "503 error unreachable 1")
	r.expect("a read", fmt.Sprint(r.send("GET /"), " ", requests.Swap(0)), "503 error unreachable 3")
}

func TestGRPCPassesThrough(t *testing.T) {
	r := newRig(t, "", `{upstream: shop}`, "")
	server := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		message, count := &wrapperspb.Int32Value{}, int32(0)
		switch method {
		case "/s/Down":
			return status.Error(codes.Unavailable, "down")
		case "/s/EndFirst":
			_ = stream.RecvMsg(message)
			_ = stream.SendMsg(message)
			return status.Error(codes.InvalidArgument, "enough")
		case "/s/Silent":
			<-stream.Context().Done()
		}
		_ = stream.SendHeader(nil)
		for stream.RecvMsg(message) == nil {
			count++
		}
		return stream.SendMsg(wrapperspb.Int32(count))
	}))
	defer server.Stop()
	listener := r.useOwnUpstream("timeout: 5s, idle_timeout: 2s, breaker: {error_count: 1, open_for: 1h}")
	go func() { _ = server.Serve(listener) }()
	client, err := grpc.NewClient(r.server.Listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.check(err)
	defer client.Close()
	message := wrapperspb.Int32(7)
	open := func(method string) grpc.ClientStream {
		stream, err := client.NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
		r.check(err)
		_ = stream.SendMsg(message)
		return stream
	}

	stream := open("/s/EndFirst")
	r.check(stream.RecvMsg(message))
	r.expect("a server that ends first", status.Code(stream.RecvMsg(message)), codes.InvalidArgument)

	silent, stream := open("/s/Silent"), open("/s/Count")
	for range 25 {
		time.Sleep(100 * time.Millisecond)
		r.check(stream.SendMsg(message))
	}
	r.check(stream.CloseSend())
	r.check(stream.RecvMsg(message))
	r.expect("an upload that outlasts the idle timeout", message.GetValue(), 26)
	r.expect("a stream that is silent both ways", status.Code(silent.RecvMsg(message)), codes.Internal)

	r.expect("the breaker so far", r.Status().Upstreams[0].Breaker, "closed")
	r.expect("a failure", status.Convert(open("/s/Down").RecvMsg(message)).Message(), "down")
	r.expect("the breaker", r.Status().Upstreams[0].Breaker, "open")
}

func TestARoutesTimeoutHoldsForAStreamedRequest(t *testing.T) {
	r := newRig(t, "timeout: 1h", `{upstream: shop, timeout: 500ms}`, "")
	r.shop.serve(hang)
	r.expect("the answer", r.do(r.request("POST /", io.MultiReader(bytes.NewReader([]byte("a"))))), "503 error timeout")
}
