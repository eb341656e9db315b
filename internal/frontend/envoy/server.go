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
	// streamWorkers is the number of long-lived goroutines that serve calls. They keep their grown
	// stacks, whereas a new goroutine for each call would have to grow its stack again. The number
	// is high because most of them are waiting for the store.
	streamWorkers = 512
	// maxStreams is the most calls that may be in flight on one connection.
	maxStreams = 4096
	// staticWindow is the size of the HTTP/2 flow control windows. A fixed size turns off the pings
	// with which gRPC would otherwise tune them.
	staticWindow = 1 << 20
)

// ServerOptions configure a Server. The zero value is usable.
type ServerOptions struct {
	// TLS is nil to serve without TLS.
	TLS *tls.Config
	// Token, if not empty, must be in the weir-token metadata of every call, except those for
	// health and reflection.
	Token string
	// MaxConnectionAge is how long a connection lasts before its client is told to reconnect, which
	// lets the client discover new nodes. Zero means no limit.
	MaxConnectionAge time.Duration
	// MaxConnectionGrace is how long in-flight calls get to finish after MaxConnectionAge. Zero
	// means no limit.
	MaxConnectionGrace time.Duration
	// JoinTrace, if not nil, adds the caller's trace to the context of each call.
	JoinTrace func(context.Context) context.Context
}

// Server is a gRPC server with the rate limit, health and reflection services. It is safe for
// concurrent use.
type Server struct {
	*grpc.Server
	// Health reports SERVING until its Shutdown method is called.
	Health *health.Server
}

// NewServer returns a gRPC server for service. The server accepts no connections until its Serve
// method is called.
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
		grpc.KeepaliveParams(keepalive.ServerParameters{
			MaxConnectionAge:      o.MaxConnectionAge,
			MaxConnectionAgeGrace: o.MaxConnectionGrace,
		}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
	}
	if o.TLS != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(o.TLS)))
	}
	s := &Server{grpc.NewServer(options...), health.NewServer()}
	rls.RegisterRateLimitServiceServer(s, guardedService{Service: service, token: o.Token, joinTrace: o.JoinTrace})
	healthpb.RegisterHealthServer(s, s.Health)
	reflection.Register(s)
	for _, name := range []string{"ratelimit", rls.RateLimitService_ServiceDesc.ServiceName} {
		s.Health.SetServingStatus(name, healthpb.HealthCheckResponse_SERVING)
	}
	return s
}

// guardedService wraps a Service with the token check and tracing of ServerOptions.
type guardedService struct {
	*Service
	token     string
	joinTrace func(context.Context) context.Context
}

// ShouldRateLimit checks the caller's token, joins its trace, and passes the request to the
// service.
func (g guardedService) ShouldRateLimit(
	ctx context.Context,
	request *rls.RateLimitRequest,
) (*rls.RateLimitResponse, error) {
	if g.token != "" {
		sent := metadata.ValueFromIncomingContext(ctx, "weir-token")
		if len(sent) != 1 || !authtoken.Matches(sent[0], g.token) {
			return nil, status.Error(codes.Unauthenticated, "the token in the weir-token metadata is missing or wrong")
		}
	}
	if g.joinTrace != nil {
		ctx = g.joinTrace(ctx)
	}
	return g.Service.ShouldRateLimit(ctx, request)
}
