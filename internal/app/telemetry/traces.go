package telemetry

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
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
	"google.golang.org/grpc/metadata"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/engine"
)

// DefaultTraceSample is the share of requests with no trace that start one.
const DefaultTraceSample = 0.01

// maxStarts is how many traces a node starts in a second, however busy it is.
const maxStarts = 1000

// TraceOptions configure Traces.
type TraceOptions struct {
	// Endpoint is the URL of a collector that takes OTLP over HTTP.
	Endpoint     string
	Sample       float64
	Node, Region string
	Events       *event.Sink
}

// Traces follows a caller's choice of whether to trace a request. Its spans have nothing that tells who the caller is.
type Traces struct {
	provider *sdktrace.TracerProvider
	tracer   trace.Tracer
	sample   float64
	starts   *rate.Limiter
	headers  propagation.TraceContext
}

// NewTraces connects to nothing yet. Close it when done.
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
	about := []attribute.KeyValue{
		attribute.String("service.name", "weir"),
		attribute.String("service.instance.id", o.Node),
	}
	if o.Region != "" {
		about = append(about, attribute.String("cloud.region", o.Region))
	}
	// The environment has the last word, as OpenTelemetry's users expect.
	service, err := resource.New(context.Background(), resource.WithAttributes(about...), resource.WithFromEnv())
	if err != nil {
		return nil, err
	}
	t := &Traces{sample: o.Sample, starts: rate.NewLimiter(maxStarts, maxStarts)}
	t.provider = sdktrace.NewTracerProvider(
		sdktrace.WithResource(service),
		sdktrace.WithSampler(sdktrace.AlwaysSample()),
		sdktrace.WithBatcher(
			quietExporter{
				exporter,
				&event.Health{Events: o.Events, Failing: event.TracesFailing, Recovered: event.TracesRecovered},
			},
		),
	)
	t.tracer = t.provider.Tracer("github.com/weirhq/weir")
	return t, nil
}

// quietExporter says once that the collector is down, where the library would say so for every batch.
type quietExporter struct {
	sdktrace.SpanExporter
	health *event.Health
}

func (e quietExporter) ExportSpans(ctx context.Context, spans []sdktrace.ReadOnlySpan) error {
	e.health.Note(e.SpanExporter.ExportSpans(ctx, spans))
	return nil
}

// Close sends what it can in a moment.
func (t *Traces) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	_ = t.provider.Shutdown(ctx) // only spans are lost
}

// wants spares a request that is not traced the making of a span.
func (t *Traces) wants(ctx context.Context, mayStart bool) bool {
	if parent := trace.SpanContextFromContext(ctx); parent.IsValid() {
		return parent.IsSampled()
	}
	return mayStart && rand.Float64() < t.sample && t.starts.Allow()
}

func (t *Traces) joined(r *http.Request) *http.Request {
	if r.Header["Traceparent"] == nil {
		return r
	}
	return r.WithContext(t.headers.Extract(r.Context(), propagation.HeaderCarrier(r.Header)))
}

// Join puts a handler's decisions in their callers' traces.
func (t *Traces) Join(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, t.joined(r)) })
}

// JoinGRPC is Join for a call's context.
func (t *Traces) JoinGRPC(ctx context.Context) context.Context {
	parent := metadata.ValueFromIncomingContext(ctx, "traceparent")
	if len(parent) == 0 {
		return ctx
	}
	return t.headers.Extract(
		ctx,
		propagation.MapCarrier{
			"traceparent": parent[0],
			"tracestate":  strings.Join(metadata.ValueFromIncomingContext(ctx, "tracestate"), ","),
		},
	)
}

// Decided adds the span of a decision that has just been made.
func (t *Traces) Decided(ctx context.Context, c *engine.Call) {
	if !t.wants(ctx, !c.IsWatched) {
		return
	}
	d := &c.Decision
	about := []attribute.KeyValue{
		attribute.String("weir.decision_id", d.ID.String()), attribute.String("weir.reason", string(d.Reason)),
		attribute.Int64("weir.policy_version", d.PolicyVersion), attribute.Bool("weir.degraded", d.Degraded),
	}
	if d.Deciding != nil {
		about = append(about, attribute.String("weir.limit", asLabel(d.Deciding.Limit.Name)))
	}
	t.decision(ctx, d.Allowed, c.Took, about...)
}

// DecidedByFiles is Decided for an answer from Envoy's files.
func (t *Traces) DecidedByFiles(ctx context.Context, name string, allowed bool, took time.Duration) {
	if t.wants(ctx, true) {
		t.decision(ctx, allowed, took, attribute.String("weir.limit", asLabel(name)))
	}
}

func (t *Traces) decision(ctx context.Context, allowed bool, took time.Duration, about ...attribute.KeyValue) {
	now := time.Now()
	_, span := t.tracer.Start(
		ctx,
		"weir.decide",
		trace.WithTimestamp(now.Add(-took)),
		trace.WithAttributes(append(about, attribute.Bool("weir.allowed", allowed))...),
	)
	span.End(trace.WithTimestamp(now))
}

// Gateway adds a span around each of its requests.
func (t *Traces) Gateway(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = t.joined(r)
		if !t.wants(r.Context(), true) {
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
		for name, header := range map[string]string{"weir.source": "Weir-Source", "weir.cause": "Weir-Cause"} {
			if value := w.Header().Get(header); value != "" {
				span.SetAttributes(attribute.String(name, value))
			}
		}
		noteStatus(span, status)
	})
}

func noteStatus(span trace.Span, status int) {
	span.SetAttributes(attribute.Int("http.response.status_code", status))
	if status >= http.StatusInternalServerError {
		span.SetStatus(codes.Error, "")
	}
}

// Upstream is a gateway's Trace.
func (t *Traces) Upstream(r *http.Request, upstream string) (end func(status int, err error)) {
	if !t.wants(r.Context(), false) {
		return func(int, error) {}
	}
	ctx, span := t.tracer.Start(
		r.Context(),
		"weir.upstream",
		trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(attribute.String("weir.upstream", asLabel(upstream))),
	)
	r.Header = maps.Clone(r.Header)
	t.headers.Inject(ctx, propagation.HeaderCarrier(r.Header))
	return func(status int, err error) {
		defer span.End()
		if err != nil {
			span.SetStatus(codes.Error, asLabel(err.Error()))
		} else {
			noteStatus(span, status)
		}
	}
}
