// Package weirgrpc provides gRPC server interceptors that limit calls with a [weir.Limiter].
//
// The policy sees each call as an HTTP request: the method is POST, the path is
// /package.Service/Method, and the metadata are the headers. The rate limit headers of the decision
// are sent back as header metadata.
//
// For an admitted call, the interceptors first wait for any delay that a leaky bucket imposes. They
// hold concurrency permits until the handler returns or panics, or the client disconnects. For limits
// with count_if, they report the HTTP status that corresponds to the handler's gRPC code.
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
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/middleware"
)

// Options configure the interceptors. The zero value is usable.
type Options struct {
	// Amend, if not nil, is called before each decision. It may add costs, and attributes that only
	// the program knows. The message argument is the request of a unary call, and nil for a stream.
	// Amend may be called concurrently.
	Amend func(ctx context.Context, message any, request *weir.Request)
}

// UnaryInterceptor returns an interceptor that passes on only the unary calls that limiter admits.
//
// A denied call fails with ResourceExhausted, or with Unauthenticated if a lookup does not know the
// caller, or with Unavailable if the store is down or the limiter is overloaded. If waiting can
// help, the status has an [errdetails.RetryInfo] that says for how long.
func UnaryInterceptor(limiter *weir.Limiter, options Options) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, message any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		var reply any
		err := options.run(ctx, limiter, info.FullMethod, message, func(ctx context.Context) (err error) {
			reply, err = handler(ctx, message)
			return err
		})
		return reply, err
	}
}

// StreamInterceptor returns an interceptor that passes on only the streams that limiter admits. A
// stream counts as one request, however many messages it carries, and holds its permits until it
// ends. A denied stream fails as described for [UnaryInterceptor].
func StreamInterceptor(limiter *weir.Limiter, options Options) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		return options.run(stream.Context(), limiter, info.FullMethod, nil, func(ctx context.Context) error {
			return handler(server, admittedStream{stream, ctx})
		})
	}
}

// DecisionFrom returns the decision with which an interceptor admitted the call that ctx belongs
// to. A handler can call [weir.Decision.Settle] on it to correct an estimated cost. For any other
// context DecisionFrom returns the zero Decision.
func DecisionFrom(ctx context.Context) weir.Decision { return middleware.From(ctx) }

// admittedStream is a server stream whose context carries the decision that admitted it.
type admittedStream struct {
	grpc.ServerStream
	ctx context.Context
}

// Context returns the context that carries the decision.
func (s admittedStream) Context() context.Context { return s.ctx }

// run decides one call, and runs handle if the call is admitted. It returns the error of handle, or
// a gRPC status that says why handle did not run.
func (o *Options) run(
	ctx context.Context,
	limiter *weir.Limiter,
	method string,
	message any,
	handle func(context.Context) error,
) error {
	request, err := limiter.RequestFrom(asHTTPRequest(ctx, method))
	if err != nil {
		return errorStatus(err)
	}
	if o.Amend != nil {
		o.Amend(ctx, message, &request)
	}
	d, err := limiter.Allow(ctx, request)
	if err != nil {
		return errorStatus(err)
	}
	header := http.Header{}
	d.SetHeaders(header)
	md := metadata.MD{}
	for name, values := range header {
		md.Set(name, values...)
	}
	_ = grpc.SetHeader(ctx, md) // it fails only outside a gRPC server
	if !d.Allowed {
		return denialStatus(d)
	}
	var handlerErr error
	err = middleware.Run(ctx, d, func(ctx context.Context) int {
		handlerErr = handle(ctx)
		return httpStatus(status.Code(handlerErr))
	})
	if err != nil {
		return errorStatus(err)
	}
	return handlerErr
}

// asHTTPRequest describes a gRPC call as an HTTP request, from which the policy's rules can read
// attributes.
func asHTTPRequest(ctx context.Context, method string) *http.Request {
	r := &http.Request{Method: http.MethodPost, RequestURI: method, URL: &url.URL{}, Header: http.Header{}}
	// The message counts as a body that is present but has no readable fields.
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

// denialStatus returns the gRPC status error for a denied call.
func denialStatus(d weir.Decision) error {
	code := codeOf(wire.StatusOf(decision.Reason(d.Reason)))
	cause := strings.TrimSpace(string(d.Reason) + " " + d.Limit)
	refusal := status.Newf(code, "rate limiter: %s", cause)
	if d.RetryAfter > 0 {
		retry := &errdetails.RetryInfo{RetryDelay: durationpb.New(d.RetryAfter)}
		if detailed, err := refusal.WithDetails(retry); err == nil {
			refusal = detailed
		}
	}
	return refusal.Err()
}

// errorStatus returns the gRPC status error for an error from the limiter or the context.
func errorStatus(err error) error {
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return status.FromContextError(err).Err()
	}
	code, detail := httpattrs.StatusOf(err)
	return status.Error(codeOf(code), detail)
}
