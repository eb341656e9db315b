package jobs

import (
	"cmp"

	"github.com/weirhq/weir/internal/limit/pace"
	"github.com/weirhq/weir/internal/limit/store"
)

// CheckRate has moved to package pace.
var CheckRate = pace.CheckRate

type movedStore = store.Store

// withMovedPace sets NewPacer from the options that have moved to pace.Options.
func (o WorkOptions) withMovedPace() WorkOptions {
	if o.NewPacer == nil && (o.Rate != "" || o.Store != nil) {
		o.NewPacer = func(queue string, concurrency int) (Pacer, error) {
			return pace.New(pace.Options{
				Queue:       cmp.Or(o.PaceOf, queue),
				Rate:        o.Rate,
				Concurrency: concurrency,
				Store:       o.Store,
				Nodes:       o.Nodes,
			})
		}
	}
	return o
}
