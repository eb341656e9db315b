package envoy

import (
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"
)

func FuzzCodec(f *testing.F) {
	f.Add([]byte("\n\x01d\x12\b\n\x06\n\x01k\x12\x01v\x12\x00"))
	f.Add([]byte("\n\x01d\x12\b\n\x06\n\x01k\x12\x01\xff\x18\x03"))
	f.Fuzz(func(t *testing.T, message []byte) {
		var want rls.RateLimitRequest
		got, err := new(decodedRequest).decode(message)
		switch usual := proto.Unmarshal(message, &want); {
		case usual == nil && (err != nil || !proto.Equal(got, &want)):
			t.Fatalf("got %v, %v; want %v", got, err, &want)
		case usual != nil && err == nil && !strings.Contains(usual.Error(), "UTF-8"):
			t.Fatalf("got %v, want %v", got, usual)
		}
	})
}
