package envoy

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"
)

func TestQuickReadingAgreesWithProtobuf(t *testing.T) {
	r, random, quick := rig{T: t}, rand.New(rand.NewPCG(9, 10)), 0
	samples := []string{"k=v", "a=é b= c=3", "=x", "", `k=v;"hitsAddend": 3`, "k=" + strings.Repeat("x", 130)}
	var reused decodedRequest
	for range 20_000 {
		message, err := proto.Marshal(r.request("d", samples[random.IntN(len(samples))], samples[random.IntN(2)]))
		r.must(err)
		for range random.IntN(3) {
			message[random.IntN(len(message))] = []byte{0, 1, 2, 10, 18, 24, 0x80, 0xff}[random.IntN(8)]
		}
		message = message[:len(message)-random.IntN(2)]
		var want rls.RateLimitRequest
		if got := &reused.RateLimitRequest; reused.readPlain(string(message)) {
			quick++
			if proto.Unmarshal(message, &want) != nil || !proto.Equal(got, &want) {
				t.Fatalf("%q reads as %v, want %v", message, got, &want)
			}
		}
	}
	if quick < 1000 {
		t.Fatalf("only %d took the quick way", quick)
	}
}

func TestQuickWritingAgreesWithProtobuf(t *testing.T) {
	descriptors := "{key: a, " + perMinute(300, "name: "+strings.Repeat("n", 200)) + "}, {key: b, " + perMinute(0, "") + "}, {key: c, rate_limit: {unlimited: true}}"
	onBothStores(t, descriptors, "{name: é"+strings.Repeat("n", 120)+", rate: 1/h}", func(r rig) {
		for _, response := range []*rls.RateLimitResponse{
			r.want("OVER_LIMIT 299 0 4294967295 0", "d", "a=1", "b=1", "c=1", "d=1"), r.want("OK 0", "other", "a=1"), r.want("OVER_LIMIT 0 0 0 0", "other", "a=1", "b=1", "c=1", "d=1"),
		} {
			response.DynamicMetadata = nil
			if want, err := proto.Marshal(response); err != nil || !bytes.Equal(appendPlainResponse(nil, response), want) {
				r.Fatalf("got %q, want %q", appendPlainResponse(nil, response), want)
			}
		}
	})
}

func TestAHeaderThatIsNotUTF8IsCounted(t *testing.T) {
	r := rig{T: t}
	message, err := proto.Marshal(r.request("d", "a=1", `k=é~x;"hitsAddend": 3`))
	r.must(err)
	got, err := new(decodedRequest).decode(bytes.Replace(message, []byte("~"), []byte{0xff}, 1))
	r.must(err)
	if want := r.request("d", "a=1", `k=é%FFx;"hitsAddend": 3`); !proto.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
