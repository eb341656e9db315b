package envoy

import (
	"context"
	"crypto/tls"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
)

const (
	// streamWorkers keep their grown stacks, where a new goroutine for each call
	// would grow one anew. Most of them are waiting for the store.
	streamWorkers = 512
	// maxStreams bounds the calls in progress on one connection.
	maxStreams = 4096
	// staticWindow turns off the pings with which gRPC sizes its windows.
	staticWindow = 1 << 20
)

// ServerOptions configure a Server. The zero value is usable.
type ServerOptions struct {
	TLS *tls.Config
	// Token is required of every call but those for health and reflection.
	Token string
	// MaxConnectionAge makes clients reconnect, and so find new nodes.
	MaxConnectionAge, MaxConnectionGrace time.Duration
	// JoinTrace gives a call's context its caller's trace. It may be nil.
	JoinTrace func(context.Context) context.Context
}

// Server is the service on gRPC, with health and reflection.
type Server struct {
	*grpc.Server
	Health *health.Server
}

// NewServer serves nothing until its Serve is called.
func NewServer(service *Service, o ServerOptions) *Server {
	options := []grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{encoding.GetCodecV2(proto.Name)}),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.StaticStreamWindowSize(staticWindow),
		grpc.StaticConnWindowSize(staticWindow),
		grpc.MaxRecvMsgSize(wire.MaxBodySize),
		grpc.MaxHeaderListSize(64 << 10),
		grpc.ConnectionTimeout(10 * time.Second),
		grpc.KeepaliveParams(
			keepalive.ServerParameters{
				MaxConnectionAge:      o.MaxConnectionAge,
				MaxConnectionAgeGrace: o.MaxConnectionGrace,
			},
		),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	}
	if o.TLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(o.TLS)))
	}
	s := &Server{grpc.NewServer(options...), health.NewServer()}
	rls.RegisterRateLimitServiceServer(s, guarded{Service: service, token: o.Token, joinTrace: o.JoinTrace})
	healthpb.RegisterHealthServer(s, s.Health)
	reflection.Register(s)
	for _, name := range []string{"ratelimit", rls.RateLimitService_ServiceDesc.ServiceName} {
		s.Health.SetServingStatus(name, healthpb.HealthCheckResponse_SERVING)
	}
	return s
}

type guarded struct {
	*Service
	token     string
	joinTrace func(context.Context) context.Context
}

func (g guarded) ShouldRateLimit(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if g.token != "" {
		if sent := metadata.ValueFromIncomingContext(
			ctx,
			"weir-token",
		); len(sent) != 1 ||
			!authtoken.Matches(sent[0], g.token) {
			return nil, status.Error(codes.Unauthenticated, "the token in the weir-token metadata is missing or wrong")
		}
	}
	if g.joinTrace != nil {
		ctx = g.joinTrace(ctx)
	}
	return g.Service.ShouldRateLimit(ctx, request)
}
