package envoy

import (
	"maps"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/structpb"
)

// echoOf returns a copy of the request for dynamic metadata, without the entries whose keys are
// secret.
func echoOf(request *rls.RateLimitRequest, isSecret func(key string) bool) map[string]any {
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
	return fields
}

// addMetadata sets the response's dynamic metadata, unless fields is nil. The metadata has the fields,
// which come from echoOf, and the configured metadata of each matched limit whose status is OK.
func addMetadata(response *rls.RateLimitResponse, fields map[string]any, matches []match) (err error) {
	if fields == nil {
		return nil
	}
	var passed map[string]any
	for i, m := range matches {
		if m.limit != nil && !m.limit.Unlimited && response.Statuses[i].Code == rls.RateLimitResponse_OK {
			passed = mergeMetadata(passed, m.limit.Metadata)
		}
	}
	if len(passed) > 0 {
		fields["metadata"] = passed
	}
	response.DynamicMetadata, err = structpb.NewStruct(fields)
	return err
}

// mergeMetadata merges two maps recursively into a new one, and changes neither. If both have a key
// and its values are not both maps, the value in first wins.
func mergeMetadata(first, second map[string]any) map[string]any {
	result := map[string]any{}
	maps.Copy(result, second)
	for key, value := range first {
		a, isMap := value.(map[string]any)
		if b, alsoMap := second[key].(map[string]any); isMap && alsoMap {
			value = mergeMetadata(a, b)
		}
		result[key] = value
	}
	return result
}
