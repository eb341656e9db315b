package weirgrpc_test

import (
	"context"
	"fmt"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/weirgrpc"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// serve puts the interceptors in front of gRPC's health service.
func serve(policy string) (client pb.HealthClient, stop func()) {
	limiter := must(weir.New(weir.Config{Policy: must(weir.ParsePolicy([]byte(policy)))}))
	server := grpc.NewServer(
		grpc.ChainUnaryInterceptor(weirgrpc.UnaryInterceptor(limiter, weirgrpc.Options{})),
		grpc.ChainStreamInterceptor(weirgrpc.StreamInterceptor(limiter, weirgrpc.Options{})),
	)
	pb.RegisterHealthServer(server, health.NewServer())
	socket := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(socket) }()
	conn := must(grpc.NewClient(socket.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy()))
	return pb.NewHealthClient(conn), func() {
		_ = conn.Close()
		server.GracefulStop()
		_ = limiter.Close()
	}
}

func Example() {
	client, stop := serve("limits: [{name: client, per: [ip], rate: 1/h}]")
	defer stop()

	for range 2 {
		_, err := client.Check(context.Background(), &pb.HealthCheckRequest{})
		fmt.Println(err)
	}
	// Output:
	// <nil>
	// rpc error: code = ResourceExhausted desc = rate limiter: limit_exceeded client
}

func TestCodesCountAsTheirStatus(t *testing.T) {
	client, stop := serve(`
attributes: {user: {header: X-User}, org: {jwt: org}}
limits: [{name: misses, match: {path: /grpc.health.v1.Health/Check, ip: 127.0.0.1}, per: user, rate: 1/h, count_if: {status: 404}}]`)
	defer stop()
	var header metadata.MD
	check := func(service string, want codes.Code, pairs ...string) *status.Status {
		t.Helper()
		_, err := client.Check(metadata.AppendToOutgoingContext(t.Context(), pairs...), &pb.HealthCheckRequest{Service: service}, grpc.Header(&header))
		if status.Code(err) != want {
			t.Fatalf("got %v, want %s", err, want)
		}
		return status.Convert(err)
	}
	check("", codes.OK, "x-user", "ann")
	check("absent", codes.NotFound, "x-user", "ann")
	check("", codes.OK, "x-user", "bob")
	check("", codes.InvalidArgument, "x-user", "bob", "x-user", "ann")
	check("", codes.Unauthenticated, "authorization", "Bearer a.b.c")
	details := check("", codes.ResourceExhausted, "x-user", "ann").Details()
	if wait := details[0].(*errdetails.RetryInfo).RetryDelay.AsDuration(); wait < 59*time.Minute || len(header.Get("retry-after")) != 1 {
		t.Errorf("got a wait of %s, and %v", wait, header)
	}
}

func TestAStreamHoldsItsPermitUntilTheClientGoes(t *testing.T) {
	client, stop := serve("limits: [{name: slots, concurrency: 1, hold: 1h}]")
	defer stop()
	code := func() codes.Code {
		_, err := client.Check(t.Context(), &pb.HealthCheckRequest{})
		return status.Code(err)
	}
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	must(must(client.Watch(ctx, &pb.HealthCheckRequest{})).Recv())
	if got := code(); got != codes.ResourceExhausted {
		t.Fatalf("got %s", got)
	}
	hangUp()
	testenv.Eventually(t, "the permit to be freed", func() bool { return code() == codes.OK })
}

func TestADelayIsWaitedOutAndAPanicFreesItsPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := "limits: [{name: a, rate: 1/5s, algorithm: leaky_bucket, max_wait: 9s}, {name: b, concurrency: 1}]"
		limiter := must(weir.New(weir.Config{Policy: must(weir.ParsePolicy([]byte(policy)))}))
		defer limiter.Close()
		intercept, info, start := weirgrpc.UnaryInterceptor(limiter, weirgrpc.Options{}), &grpc.UnaryServerInfo{FullMethod: "/a/b"}, time.Now()
		func() {
			defer func() {
				if recover() == nil {
					t.Error("the panic did not go on")
				}
			}()
			_, _ = intercept(t.Context(), nil, info, func(context.Context, any) (any, error) { panic("boom") })
		}()
		turn, err := intercept(t.Context(), nil, info, func(context.Context, any) (any, error) { return time.Since(start), nil })
		if turn != 5*time.Second || err != nil {
			t.Errorf("the next call ran after %v, with %v", turn, err)
		}
	})
}
