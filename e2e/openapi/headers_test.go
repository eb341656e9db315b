package openapi

import (
	"testing"

	"github.com/dunglas/httpsfv"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/httpapitest"
)

func TestQuotaHeadersAreStructuredFields(t *testing.T) {
	for limit, want := range map[string]string{
		"name: a, rate: 0.2/s":                 `"a";q=1;w=5`,
		"name: a, rate: 10/100ms":              `"a";q=100;w=1`,
		"name: a, rate: 1e15/day":              `"a";q=999999999999999;w=86400`,
		"name: a, concurrency: 3":              `"a";q=3;qu="concurrent-requests"`,
		"name: a, rate: 50.5/day, unit: usd":   `"a";q=50;w=86400;weir-unit="usd"`,
		`name: 'é "x", \ 100%', rate: 10k/day`: `"%C3%A9 \"x\", \\ 100%25";q=10000;w=86400`,
	} {
		got := httpapitest.NewRig(t, "{"+limit+"}", httpapi.Options{}, nil).Post(wire.CheckPath, `{"cost": {"usd": 0.25}}`)
		httpapitest.Decode[wire.CheckResponse](t, got)
		testenv.Equal(t, limit, got.Header.Get("RateLimit-Policy"), want)
		for _, name := range []string{"RateLimit", "RateLimit-Policy"} {
			if list, err := httpsfv.UnmarshalList(got.Header.Values(name)); err != nil || len(list) != 1 {
				t.Errorf("%s: %s is not a list of one: %v", name, got.Header.Get(name), err)
			}
		}
	}
}
