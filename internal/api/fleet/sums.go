package fleet

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// Others stands for the tenants, routes, models or outcomes that are too many to count by name.
const Others = "(others)"

const (
	// KeptRows is about how many a period has, besides those of the others.
	KeptRows    = 200
	keptLimits  = 500
	maxOutcomes = 20
	// A latency's bucket ends at 2^(its number/bucketsInDoubling) microseconds.
	bucketsInDoubling = 4
	lastBucket        = 36 * bucketsInDoubling
)

// RowKey is what requests are summed by.
type RowKey struct {
	engine.Labels
	Region string `json:"region,omitempty"`
}

// Counts are sums over requests.
type Counts struct {
	Requests int64 `json:"requests,omitempty"`
	Denied   int64 `json:"denied,omitempty"`
	Degraded int64 `json:"degraded,omitempty"`
	// Overloads were turned away for want of room, in the node or the upstream.
	Overloads       int64 `json:"overloads,omitempty"`
	StoreOperations int64 `json:"store_operations,omitempty"`
	// Answers counts the calls to an upstream whose end is known, and Errors those with a 5xx or no answer.
	Answers  int64            `json:"answers,omitempty"`
	Errors   int64            `json:"errors,omitempty"`
	Latency  map[int]int64    `json:"latency,omitempty"`
	Outcomes map[string]int64 `json:"outcomes,omitempty"`
	// Wrong counts the denials that an operator has marked so. No node sends it.
	Wrong int64 `json:"-"`
}

// Row is a key's counts.
type Row struct {
	RowKey
	Counts
}

// LatencyOf is the middle of a bucket, which is within a tenth of any latency in it.
func LatencyOf(bucket int) time.Duration {
	return time.Duration(math.Exp2((float64(bucket)-0.5)/bucketsInDoubling) * float64(time.Microsecond))
}

// AddLatency counts one answer's.
func (c *Counts) AddLatency(took time.Duration) {
	c.addToBucket(int(math.Ceil(bucketsInDoubling*math.Log2(float64(max(took.Microseconds(), 1))))), 1)
}

func (c *Counts) addToBucket(bucket int, n int64) {
	if c.Latency == nil {
		c.Latency = map[int]int64{}
	}
	c.Latency[min(max(bucket, 0), lastBucket)] += n
}

// AddOutcome copies the name if it is new.
func (c *Counts) AddOutcome(name string, n int64) {
	if _, known := c.Outcomes[name]; !known && len(c.Outcomes) >= maxOutcomes {
		name = Others
	} else if c.Outcomes == nil {
		c.Outcomes = map[string]int64{}
	}
	c.Outcomes[strings.Clone(name)] += n
}

// Add shares nothing with the other.
func (c *Counts) Add(o *Counts) {
	c.Requests = c.Requests + o.Requests
	c.Denied = c.Denied + o.Denied
	c.Degraded = c.Degraded + o.Degraded
	c.Overloads = c.Overloads + o.Overloads
	c.StoreOperations = c.StoreOperations + o.StoreOperations
	c.Answers = c.Answers + o.Answers
	c.Errors = c.Errors + o.Errors
	c.Wrong = c.Wrong + o.Wrong
	for bucket, n := range o.Latency {
		c.addToBucket(bucket, n)
	}
	if len(o.Outcomes) == 0 {
		return
	}
	// The commonest get the room that is left.
	for _, name := range slices.SortedFunc(maps.Keys(o.Outcomes), func(a, b string) int { return cmp.Compare(o.Outcomes[b], o.Outcomes[a]) }) {
		c.AddOutcome(name, o.Outcomes[name])
	}
}

// Sums adds up periods. The zero value is usable.
type Sums struct {
	rows   map[RowKey]*Counts
	limits map[LimitCount]LimitCount
}

// Len is the number of rows.
func (s *Sums) Len() int { return len(s.rows) }

// AddRow keeps the key's texts.
func (s *Sums) AddRow(key RowKey, c *Counts) {
	if s.rows == nil {
		s.rows = map[RowKey]*Counts{}
	}
	if s.rows[key] == nil {
		s.rows[key] = &Counts{}
	}
	s.rows[key].Add(c)
}

// AddLimit keeps a limit's time in shadow apart.
func (s *Sums) AddLimit(l LimitCount) {
	if s.limits == nil {
		s.limits = map[LimitCount]LimitCount{}
	}
	key := LimitCount{Name: l.Name, Shadow: l.Shadow}
	l.Requests = l.Requests + s.limits[key].Requests
	l.Refused = l.Refused + s.limits[key].Refused
	s.limits[key] = l
}

// Add takes a whole period.
func (s *Sums) Add(p Period) {
	for i := range p.Rows {
		s.AddRow(p.Rows[i].RowKey, &p.Rows[i].Counts)
	}
	for _, l := range p.Limits {
		s.AddLimit(l)
	}
}

// heaviest favours those who are denied, since they are the ones that an operator looks for.
func (s *Sums) heaviest() []Row {
	rows := make([]Row, 0, len(s.rows))
	for key, counts := range s.rows {
		rows = append(rows, Row{key, *counts})
	}
	weight := func(r *Row) int64 { return r.Requests + r.Answers + 10*(r.Denied+r.Wrong) }
	slices.SortFunc(rows, func(a, b Row) int {
		return cmp.Or(
			cmp.Compare(weight(&b), weight(&a)),
			strings.Compare(a.Tenant, b.Tenant),
			strings.Compare(a.Route, b.Route),
		)
	})
	return rows
}

// Period has that many rows by name, the heaviest first. The rest lose their tenant, and if they are still too many, their route.
func (s *Sums) Period(named int) (p Period) {
	var folded Sums
	for i, row := range s.heaviest() {
		if i >= named {
			row.Tenant = Others
			if folded.rows[row.RowKey] == nil && len(folded.rows) >= named+named/2 {
				row.Route = Others
			}
		}
		folded.AddRow(row.RowKey, &row.Counts)
	}
	p.Rows, p.Limits = folded.heaviest(), slices.SortedFunc(maps.Values(s.limits), func(a, b LimitCount) int {
		return cmp.Or(
			cmp.Compare(b.Refused, a.Refused),
			cmp.Compare(b.Requests, a.Requests),
			strings.Compare(a.Name, b.Name),
		)
	})
	p.Limits = p.Limits[:min(len(p.Limits), keptLimits)]
	return p
}

// Trim bounds the sums as Period does, once they are several times that size.
func (s *Sums) Trim(named int) {
	if len(s.rows) > 4*named {
		p := s.Period(named)
		*s = Sums{}
		s.Add(p)
	}
}
