// Package weirgrpc puts a Weir limiter in front of a gRPC server's methods.
//
// A call is limited as the HTTP request that it is: its method is POST, its path
// is /package.Service/Method, and its metadata are its headers. The interceptors
// wait out a leaky bucket's delay, report the call's code for count_if as its
// HTTP status, and hold permits until the handler returns or panics, or the
// client goes away.
package weirgrpc

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/middleware"
)

// Options configure the interceptors. The zero value is usable.
type Options struct {
	// Amend may add what only the program knows: attributes and costs. message is
	// the request of a unary call, and nil for a stream.
	Amend func(ctx context.Context, message any, request *weir.Request)
}

// UnaryInterceptor limits unary calls. A denial is ResourceExhausted, with a RetryInfo.
func UnaryInterceptor(limiter *weir.Limiter, options Options) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, message any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
		err = options.run(ctx, limiter, info.FullMethod, message, func(ctx context.Context) (err error) {
			reply, err = handler(ctx, message)
			return err
		})
		return reply, err
	}
}

// StreamInterceptor limits streams, each as one request.
func StreamInterceptor(limiter *weir.Limiter, options Options) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return options.run(stream.Context(), limiter, info.FullMethod, nil, func(ctx context.Context) error {
			return handler(server, admittedStream{stream, ctx})
		})
	}
}

// DecisionFrom is the decision that admitted the call, for a handler to settle
// an estimate with. Outside the interceptors it is the zero one.
func DecisionFrom(ctx context.Context) weir.Decision { return middleware.From(ctx) }

type admittedStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s admittedStream) Context() context.Context { return s.ctx }

func (o *Options) run(
	ctx context.Context,
	limiter *weir.Limiter,
	method string,
	message any,
	handle func(context.Context) error,
) error {
	request, err := limiter.RequestFrom(asHTTP(ctx, method))
	if err != nil {
		return failure(err)
	}
	if o.Amend != nil {
		o.Amend(ctx, message, &request)
	}
	d, err := limiter.Allow(ctx, request)
	if err != nil {
		return failure(err)
	}
	header := http.Header{}
	answer := metadata.MD{}
	d.SetHeaders(header)
	for name, values := range header {
		answer.Set(name, values...)
	}
	_ = grpc.SetHeader(ctx, answer)
	if !d.Allowed { // that fails only outside a server
		return denial(d)
	}
	if late := middleware.Run(ctx, d, func(ctx context.Context) int {
		err = handle(ctx)
		return httpStatus(status.Code(err))
	}); late != nil {
		return failure(late)
	}
	return err
}

func asHTTP(ctx context.Context, method string) *http.Request {
	r := &http.Request{Method: http.MethodPost, RequestURI: method, URL: &url.URL{}, Header: http.Header{}}
	// A call's message is a body in which no field can be read.
	r.Body = http.NoBody
	r.ContentLength = -1
	sent, _ := metadata.FromIncomingContext(ctx)
	for name, values := range sent {
		r.Header[http.CanonicalHeaderKey(name)] = values
		if name == ":authority" && len(values) > 0 {
			r.Host = values[0]
		}
	}
	if r.Header["Content-Type"] == nil {
		r.Header.Set("Content-Type", "application/grpc")
	}
	if caller, ok := peer.FromContext(ctx); ok && caller.Addr != nil {
		r.RemoteAddr = caller.Addr.String()
	}
	return r.WithContext(ctx)
}

func denial(d weir.Decision) error {
	refusal := status.Newf(
		codeOf(wire.StatusOf(engine.Reason(d.Reason))),
		"rate limiter: %s",
		strings.TrimSpace(string(d.Reason)+" "+d.Limit),
	)
	if detailed, err := refusal.WithDetails(
		&errdetails.RetryInfo{RetryDelay: durationpb.New(d.RetryAfter)},
	); err == nil &&
		d.RetryAfter > 0 {
		refusal = detailed
	}
	return refusal.Err()
}

func failure(err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return status.FromContextError(err).Err()
	}
	code, detail := httpattrs.StatusOf(err)
	return status.Error(codeOf(code), detail)
}
