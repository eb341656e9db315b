package storetest

import (
	"math/rand/v2"
	"testing"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

func TestEveryRateAlgorithmHasAModel(t *testing.T) {
	for _, kind := range algorithm.RateKinds() {
		s, ok := specs[kind]
		if !ok {
			t.Errorf("%v has no entry in specs", kind)
			continue
		}
		rule, m := s.random(rand.New(rand.NewPCG(1, 1)), 10, minute)
		if rule.Kind != kind || s.allowing(10, minute).Kind != kind {
			t.Errorf("the spec of %v makes rules of another kind", kind)
		}
		m.take(start(), 1000)
		if m.fits(start(), 1) {
			t.Errorf("the model of %v admits a request beyond its limit", kind)
		}
	}
}
