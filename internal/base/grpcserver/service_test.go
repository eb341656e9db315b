package grpcserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weirhq/weir/internal/testenv"
)

func TestHealthAndReflection(t *testing.T) {
	r := newRig(t, Options{})
	states := health.NewServer()
	healthpb.RegisterHealthServer(r, states)
	reflection.Register(r)
	client := dial(t, r.listen())
	testenv.NoError(t, echo(t.Context(), client, batchPath, nil))

	checker := healthpb.NewHealthClient(client)
	state, err := checker.Check(t.Context(), &healthpb.HealthCheckRequest{})
	testenv.Prints(t, "SERVING <nil>", state.GetStatus(), err)
	_, err = checker.Check(t.Context(), &healthpb.HealthCheckRequest{Service: "other"})
	testenv.Equal(t, "an unknown service", status.Code(err), codes.NotFound)

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	watch, err := checker.Watch(ctx, &healthpb.HealthCheckRequest{})
	testenv.NoError(t, err)
	for _, want := range []string{"SERVING <nil>", "NOT_SERVING <nil>"} {
		state, err = watch.Recv()
		testenv.Prints(t, want, state.GetStatus(), err)
		states.Shutdown()
	}
	cancel()

	info, err := reflectionpb.NewServerReflectionClient(client).ServerReflectionInfo(t.Context())
	testenv.NoError(t, err)
	ask := func(request *reflectionpb.ServerReflectionRequest) *reflectionpb.ServerReflectionResponse {
		testenv.NoError(t, info.Send(request))
		return testenv.Must[*reflectionpb.ServerReflectionResponse](t)(info.Recv())
	}
	var names []string
	for _, service := range ask(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}).GetListServicesResponse().GetService() {
		names = append(names, service.Name)
	}
	slices.Sort(names)
	testenv.EqualText(t, "the services", names, "[grpc.health.v1.Health grpc.reflection.v1.ServerReflection grpc.reflection.v1alpha.ServerReflection test.Echo]")
	file := ask(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: "grpc.health.v1.Health"}})
	testenv.Equal(t, "the files", len(file.GetFileDescriptorResponse().GetFileDescriptorProto()), 1)
	testenv.NoError(t, info.CloseSend())
	_, err = info.Recv()
	testenv.Equal(t, "the end", err, io.EOF)
	testenv.Eventually(t, "the server to be idle", func() bool { return r.load() == load{} })
}

func TestAStreamMaySendWhileItReceives(t *testing.T) {
	r := newRig(t, Options{MaxMessageSize: 70_000})
	chat, err := dial(t, r.listen()).NewStream(t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, chatPath)
	testenv.NoError(t, err)
	const count = 100
	go func() {
		for i := range count {
			_ = chat.SendMsg(wrapperspb.Bytes(pattern(700 * i))) // a failure shows in what is received
		}
		_ = chat.CloseSend()
	}()
	for i := range count {
		var got wrapperspb.BytesValue
		testenv.NoError(t, chat.RecvMsg(&got))
		testenv.Equal(t, fmt.Sprint("message ", i, " is intact"), string(got.Value) == string(pattern(700*i)), true)
	}
	testenv.Equal(t, "the end", chat.RecvMsg(new(wrapperspb.BytesValue)), io.EOF)
}

func TestAServiceSetsHeadersAndTrailers(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		long := strings.Repeat("~", 40_000)
		r.RegisterService(&grpc.ServiceDesc{ServiceName: "test.Other", Streams: []grpc.StreamDesc{{StreamName: "Do", Handler: func(_ any, stream grpc.ServerStream) error {
			testenv.Equal(t, "SetHeader", stream.SetHeader(metadata.Pairs("first", long)), nil)
			testenv.Equal(t, "SendHeader", stream.SendHeader(metadata.Pairs("second-bin", "\x00")), nil)
			testenv.Equal(t, "SetHeader afterwards", stream.SetHeader(metadata.Pairs("late", "1")), errHeadersSent)
			stream.SetTrailer(metadata.Pairs("third", "3"))
			return errors.New("plain")
		}}}}, nil)
		c := r.connect()
		for range 3 {
			c.expectUsable()
		}
		id := c.call("/test.Other/Do")
		c.expect(id, "200 2")
		fields := c.reply(id).fields
		testenv.Prints(t, "true AA 3 plain", fields["first"] == long, fields["second-bin"], fields["third"], fields["grpc-message"])
		c.expectUsable()
	})
}
