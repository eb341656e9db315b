package kafkabroker

import (
	"testing"
)

func FuzzProgress(f *testing.F) {
	f.Add("5 1 2 4 3")
	f.Fuzz(func(t *testing.T, metadata string) {
		_, settled := progress{7, metadata}.decode()
		at := int64(7)
		for _, r := range settled {
			if r.from < at || r.to < r.from || r.to > r.from && !isIn(settled, r.from) {
				t.Fatalf("got %v", settled)
			}
			at = r.to
		}
	})
}
