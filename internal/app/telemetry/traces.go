package telemetry

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"time"

	"github.com/felixge/httpsnoop"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

// DefaultTraceSample is the default of the flag that sets TraceOptions.Sample.
const DefaultTraceSample = 0.01

// maxNewTracesPerSecond caps the traces that a node starts itself, however busy it is.
const maxNewTracesPerSecond = 1000

// TraceOptions configure NewTraces.
type TraceOptions struct {
	// Endpoint is the URL of a collector that accepts OTLP over HTTP. Its path defaults to
	// /v1/traces.
	Endpoint string
	// Sample is the probability, from 0 to 1, that a request which arrives without a trace starts
	// one.
	Sample float64
	// Node and Region identify this node in every span. Region may be empty.
	Node, Region string
	// Events receives an event when exporting starts to fail, and when it recovers.
	Events *event.Sink
}

// Traces creates spans and exports them in the background. If a request arrives with a trace, the
// caller's choice of whether to sample it is followed. No span has anything that identifies the
// caller. Traces is safe for concurrent use.
type Traces struct {
	provider *sdktrace.TracerProvider
	tracer   trace.Tracer
	sample   float64
	// starts limits the rate of the traces that this node starts.
	starts     *rate.Limiter
	propagator propagation.TraceContext
}

// NewTraces returns a Traces that exports to o.Endpoint. It does not connect yet, so it succeeds
// while the collector is down. The caller must call Close.
func NewTraces(o TraceOptions) (*Traces, error) {
	endpoint, err := url.Parse(o.Endpoint)
	if err != nil || endpoint.Host == "" || endpoint.Scheme != "http" && endpoint.Scheme != "https" {
		return nil, errors.New("it must be a URL like http://localhost:4318")
	}
	if endpoint.Path == "" || endpoint.Path == "/" {
		endpoint.Path = "/v1/traces"
	}
	exporter, err := otlptracehttp.New(context.Background(), otlptracehttp.WithEndpointURL(endpoint.String()))
	if err != nil {
		return nil, err
	}
	attributes := []attribute.KeyValue{
		attribute.String("service.name", "weir"),
		attribute.String("service.instance.id", o.Node),
	}
	if o.Region != "" {
		attributes = append(attributes, attribute.String("cloud.region", o.Region))
	}
	// OpenTelemetry's environment variables override these attributes, as its users expect.
	service, err := resource.New(context.Background(), resource.WithAttributes(attributes...), resource.WithFromEnv())
	if err != nil {
		return nil, err
	}
	t := &Traces{sample: o.Sample, starts: rate.NewLimiter(maxNewTracesPerSecond, maxNewTracesPerSecond)}
	health := &event.Health{Events: o.Events, Failing: event.TracesFailing, Recovered: event.TracesRecovered}
	t.provider = sdktrace.NewTracerProvider(
		sdktrace.WithResource(service),
		sdktrace.WithSampler(sdktrace.AlwaysSample()),
		sdktrace.WithBatcher(quietExporter{SpanExporter: exporter, health: health}),
	)
	t.tracer = t.provider.Tracer("github.com/weirhq/weir")
	return t, nil
}

// quietExporter reports an outage of the collector once, whereas the OpenTelemetry SDK would log an
// error for every batch.
type quietExporter struct {
	sdktrace.SpanExporter
	health *event.Health
}

// ExportSpans exports the spans and records the result in e.health. It always returns nil, so that
// the SDK logs nothing.
func (e quietExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	e.health.Note(e.SpanExporter.ExportSpans(ctx, spans))
	return nil
}

// Close exports the remaining spans and stops. It blocks for at most two seconds.
func (t *Traces) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_ = t.provider.Shutdown(ctx) // a failure loses only the spans that were not yet sent
}

// shouldTrace reports whether to create a span in ctx, so that an untraced request avoids that
// cost. It follows the parent span if there is one. Otherwise it samples a new trace, but only if
// mayStart is true.
func (t *Traces) shouldTrace(ctx context.Context, mayStart bool) bool {
	if parent := trace.SpanContextFromContext(ctx); parent.IsValid() {
		return parent.IsSampled()
	}
	return mayStart && rand.Float64() < t.sample && t.starts.Allow()
}

// withCallerTrace returns r with the trace of its Traceparent header in its context, or r itself if
// it has no such header.
func (t *Traces) withCallerTrace(r *http.Request) *http.Request {
	if r.Header["Traceparent"] == nil {
		return r
	}
	return r.WithContext(t.propagator.Extract(r.Context(), propagation.HeaderCarrier(r.Header)))
}

// Join wraps next, so that the spans of its decisions become part of each caller's trace.
func (t *Traces) Join(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, t.withCallerTrace(r)) })
}

// JoinGRPC returns a context with the trace of a gRPC call's traceparent and tracestate metadata.
func (t *Traces) JoinGRPC(parent, state string) context.Context {
	carrier := propagation.MapCarrier{"traceparent": parent, "tracestate": state}
	return t.propagator.Extract(context.Background(), carrier)
}

// Decided records a span for a decision that has just been made, if the request is traced. A
// decision for the gateway never starts a trace, since the gateway has already chosen whether to.
func (t *Traces) Decided(ctx context.Context, c *engine.Call) {
	if !t.shouldTrace(ctx, !c.IsWatched) {
		return
	}
	d := &c.Decision
	attributes := []attribute.KeyValue{
		attribute.String("weir.decision_id", d.ID.String()),
		attribute.String("weir.reason", string(d.Reason)),
		attribute.Int64("weir.policy_version", d.PolicyVersion),
		attribute.Bool("weir.degraded", d.Degraded),
	}
	if d.Deciding != nil {
		attributes = append(attributes, attribute.String("weir.limit", asLabel(d.Deciding.Limit.Name)))
	}
	t.addDecisionSpan(ctx, d.Allowed, c.Took, attributes...)
}

// DecidedByFiles is like Decided, for a request that Envoy's configuration files decided. The name
// argument is reported as the limit.
func (t *Traces) DecidedByFiles(ctx context.Context, name string, allowed bool, took time.Duration) {
	if t.shouldTrace(ctx, true) {
		t.addDecisionSpan(ctx, allowed, took, attribute.String("weir.limit", asLabel(name)))
	}
}

// addDecisionSpan records a weir.decide span that ends now and lasted for took.
func (t *Traces) addDecisionSpan(
	ctx context.Context,
	allowed bool,
	took time.Duration,
	attributes ...attribute.KeyValue,
) {
	now := time.Now()
	attributes = append(attributes, attribute.Bool("weir.allowed", allowed))
	_, span := t.tracer.Start(
		ctx,
		"weir.decide",
		trace.WithTimestamp(now.Add(-took)),
		trace.WithAttributes(attributes...),
	)
	span.End(trace.WithTimestamp(now))
}

// Gateway wraps the gateway's handler, and records a weir.gateway span around each request that is
// traced.
func (t *Traces) Gateway(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = t.withCallerTrace(r)
		if !t.shouldTrace(r.Context(), true) {
			next.ServeHTTP(w, r)
			return
		}
		ctx, span := t.tracer.Start(
			r.Context(),
			"weir.gateway",
			trace.WithSpanKind(trace.SpanKindServer),
			trace.WithAttributes(attribute.String("http.request.method", r.Method)),
		)
		defer span.End()
		status := httpsnoop.CaptureMetrics(next, w, r.WithContext(ctx)).Code
		if source := w.Header().Get("Weir-Source"); source != "" {
			span.SetAttributes(attribute.String("weir.source", source))
		}
		if cause := w.Header().Get("Weir-Cause"); cause != "" {
			span.SetAttributes(attribute.String("weir.cause", cause))
		}
		setSpanStatus(span, status)
	})
}

// setSpanStatus records an HTTP status on span, and marks the span as failed if the status is 5xx.
func setSpanStatus(span trace.Span, status int) {
	span.SetAttributes(attribute.Int("http.response.status_code", status))
	if status >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, "")
	}
}

// Upstream starts a weir.upstream span for a call to an upstream, if the request is traced. It then
// replaces r.Header by a copy that passes the trace on. The caller must call end with the call's
// result. Upstream serves as the Trace of gateway.Watchers.
func (t *Traces) Upstream(r *http.Request, upstream string) (end func(status int, err error)) {
	if !t.shouldTrace(r.Context(), false) {
		return func(int, error) {}
	}
	ctx, span := t.tracer.Start(
		r.Context(),
		"weir.upstream",
		trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(attribute.String("weir.upstream", asLabel(upstream))),
	)
	r.Header = maps.Clone(r.Header)
	t.propagator.Inject(ctx, propagation.HeaderCarrier(r.Header))
	return func(status int, err error) {
		defer span.End()
		if err != nil {
			span.SetStatus(codes.Error, asLabel(err.Error()))
		} else {
			setSpanStatus(span, status)
		}
	}
}
