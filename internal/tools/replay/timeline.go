package replay

const maxBuckets = 120

// timeline counts requests over time in at most maxBuckets buckets, which widen as the logs go on.
type timeline struct {
	// start and width are in seconds.
	start, width int64
	buckets      []bucket
}

type bucket struct{ requests, denied, oldDenied int64 }

// nextWidth returns the next round bucket width in seconds, which is a multiple of width.
func nextWidth(width int64) int64 {
	for _, round := range []int64{1, 5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 86400} {
		if round > width {
			return round
		}
	}
	return 2 * width
}

// add counts one request. Calls must come in time order.
func (t *timeline) add(microseconds int64, allowed, oldAllowed bool) {
	at := microseconds / 1e6
	if t.width == 0 {
		t.start = at
		t.width = 1
	}
	for (at-t.start)/t.width >= maxBuckets {
		t.widen()
	}
	b := t.at(at)
	b.requests++
	if !allowed {
		b.denied++
	}
	if !oldAllowed {
		b.oldDenied++
	}
}

// at returns the bucket for a Unix time, and adds buckets up to it if needed.
func (t *timeline) at(seconds int64) *bucket {
	i := int(max(seconds-t.start, 0) / t.width)
	for len(t.buckets) <= i {
		t.buckets = append(t.buckets, bucket{})
	}
	return &t.buckets[i]
}

// widen merges the buckets into wider ones.
func (t *timeline) widen() {
	old := *t
	width := nextWidth(t.width)
	*t = timeline{start: old.start - (old.start%width+width)%width, width: width}
	for i, b := range old.buckets {
		into := t.at(old.start + int64(i)*old.width)
		into.requests += b.requests
		into.denied += b.denied
		into.oldDenied += b.oldDenied
	}
}
