// Package envoy serves Envoy's rate limit protocol, from the files of
// envoyproxy/ratelimit or from a Weir policy.
package envoy

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/frontend/envoyconfig"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxDescriptors bounds a request.
const maxDescriptors = 1000

// Settings are the switches for the files. All but the last are those of envoyproxy/ratelimit.
type Settings struct {
	MergeDomains bool
	// Shadow answers OK whatever the limits say.
	Shadow bool
	// Quota puts every descriptor in quota_mode.
	Quota           bool
	DynamicMetadata bool
	ResponseHeaders bool
	// The names of those headers.
	LimitHeader, RemainingHeader, ResetHeader string
	// NearLimitRatio is the share of a limit above which hits are counted as near it.
	NearLimitRatio float32
	// BudgetsFailOpen leaves it to Envoy whether to admit beyond a budget while the store is down.
	BudgetsFailOpen bool
}

func (s *Settings) budgetFailureMode() policy.FailureMode {
	if s.BudgetsFailOpen {
		return policy.FailOpen
	}
	return policy.FailLocal
}

// Options configure a Service.
type Options struct {
	Settings
	Engine *engine.Engine
	// UsePolicy gives domains that have no file to the engine's policy.
	UsePolicy bool
	Dialect   wire.Dialect
	// OnDecided hears of each answer from the files, with the name of the limit that decided, if any did. It may be nil.
	OnDecided func(ctx context.Context, name string, allowed bool, operations int64, took time.Duration)
}

// Service is Envoy's RateLimitService.
type Service struct {
	rls.UnimplementedRateLimitServiceServer
	options Options
	config  atomic.Pointer[envoyconfig.Config]
	metrics *metrics
	scratch sync.Pool
}

// New returns a service with no files.
func New(options Options) *Service {
	s := &Service{options: options, metrics: newMetrics()}
	s.scratch.New = func() any { return new(scratch) }
	s.config.Store(&envoyconfig.Config{})
	return s
}

// SetConfig swaps the files for the next request on.
func (s *Service) SetConfig(config *envoyconfig.Config) {
	s.options.Engine.SetOutsideTables(config.Tables())
	s.config.Store(config)
}

// ShouldRateLimit implements the protocol. Its error is a gRPC status.
func (s *Service) ShouldRateLimit(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	response, err := s.serve(ctx, request)
	if err != nil {
		return nil, statusOf(err).Err()
	}
	return response, nil
}

// serve is for gRPC and /json alike. Its errors are those of the engine.
func (s *Service) serve(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	response, err := s.answer(ctx, request)
	if err != nil {
		s.metrics.errors.WithLabelValues(statusOf(err).Code().String()).Inc()
		return nil, err
	}
	if s.options.Shadow && response.OverallCode == rls.RateLimitResponse_OVER_LIMIT {
		response.OverallCode = rls.RateLimitResponse_OK
		s.metrics.globalShadow.Inc()
	}
	return response, nil
}

func (s *Service) answer(ctx context.Context, request *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	if err := check(request); err != nil {
		return nil, engine.InvalidError{Cause: err}
	}
	domain := s.config.Load().Domains[request.Domain]
	if domain == nil && s.options.UsePolicy {
		return s.answerByPolicy(ctx, request)
	}
	if domain == nil {
		s.metrics.unknownDomain.Inc()
	}
	return s.answerByFiles(ctx, request, domain)
}

func check(request *rls.RateLimitRequest) error {
	switch {
	case request.Domain == "" || len(request.Domain) > policy.MaxValueSize:
		return errors.New("the domain must have from 1 byte to 4 KiB")
	case len(request.Descriptors) == 0 || len(request.Descriptors) > maxDescriptors:
		return fmt.Errorf("a request must have from 1 to %d descriptors", maxDescriptors)
	}
	for i, d := range request.Descriptors {
		// Envoy sends one with no entries when all its actions are skipped.
		if len(d.Entries) > policy.MaxAttributes {
			return fmt.Errorf("descriptors[%d] has more than %d entries", i, policy.MaxAttributes)
		}
		if d.Limit != nil && envoyconfig.Unit(d.Limit.Unit.String()).Length() == 0 {
			return fmt.Errorf("descriptors[%d] has a limit with the unknown unit %s", i, d.Limit.Unit)
		}
		for _, e := range d.Entries {
			if e.GetKey() == "" {
				return fmt.Errorf("descriptors[%d] has an entry with no key", i)
			}
		}
	}
	return nil
}

func statusOf(err error) *status.Status {
	switch {
	case errors.As(err, new(engine.InvalidError)):
		return status.New(codes.InvalidArgument, err.Error())
	case errors.Is(err, engine.ErrStoreUnavailable):
		// The cause names the store's address, so it goes to the log alone.
		return status.New(codes.Unavailable, engine.ErrStoreUnavailable.Error())
	}
	return status.FromContextError(err)
}

func unitCode(unit envoyconfig.Unit) rls.RateLimitResponse_RateLimit_Unit {
	return rls.RateLimitResponse_RateLimit_Unit(rls.RateLimitResponse_RateLimit_Unit_value[string(unit)])
}
