package envoy

import (
	"maps"
	"strconv"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

func (s *Settings) headers(status *rls.RateLimitResponse_DescriptorStatus) []*core.HeaderValue {
	return []*core.HeaderValue{
		{Key: s.LimitHeader, Value: strconv.FormatUint(uint64(status.CurrentLimit.RequestsPerUnit), 10)},
		{Key: s.RemainingHeader, Value: strconv.FormatUint(uint64(status.LimitRemaining), 10)},
		{Key: s.ResetHeader, Value: strconv.FormatInt(status.DurationUntilReset.Seconds, 10)},
	}
}

// addMetadata echoes the request, with the metadata of the limits that passed.
func addMetadata(
	response *rls.RateLimitResponse,
	request *rls.RateLimitRequest,
	matches []match,
	isSecret func(key string) bool,
) (err error) {
	var descriptors []any
	for _, d := range request.Descriptors {
		var entries []any
		for _, e := range d.Entries {
			if !isSecret(e.Key) {
				entries = append(entries, e.Key+"="+e.Value)
			}
		}
		echo := map[string]any{"entries": entries}
		if d.Limit != nil {
			echo["limit"] = d.Limit.String()
		}
		if d.HitsAddend != nil {
			echo["hitsAddend"] = d.HitsAddend.Value
		}
		descriptors = append(descriptors, echo)
	}
	fields := map[string]any{"domain": request.Domain, "descriptors": descriptors}
	if request.HitsAddend != 0 {
		fields["hitsAddend"] = request.HitsAddend
	}
	var passed map[string]any
	for i, m := range matches {
		if m.limit != nil && !m.limit.Unlimited && response.Statuses[i].Code == rls.RateLimitResponse_OK {
			passed = merged(passed, m.limit.Metadata)
		}
	}
	if len(passed) > 0 {
		fields["metadata"] = passed
	}
	response.DynamicMetadata, err = structpb.NewStruct(fields)
	return err
}

// merged changes neither map. Where both have a plain value, the first wins.
func merged(first, second map[string]any) map[string]any {
	result := map[string]any{}
	maps.Copy(result, second)
	for key, value := range first {
		a, isMap := value.(map[string]any)
		if b, alsoMap := second[key].(map[string]any); isMap && alsoMap {
			value = merged(a, b)
		}
		result[key] = value
	}
	return result
}
