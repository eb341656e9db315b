package model

import (
	"slices"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// checkVersions requires that all the limits in one response come from one edition, and that a
// version number means the same edition in every response and acknowledgement.
func checkVersions(c *checker) {
	type version struct{ source, number int }
	meaning := map[version]int{}
	for _, call := range c.calls {
		if !call.Answered() || len(call.Editions) == 0 {
			continue
		}
		edition := call.Editions[0]
		c.expect(OneVersion, slices.Min(call.Editions) == slices.Max(call.Editions), call.End,
			"call %d was decided by the editions %v", call.ID, call.Editions)
		// Version 0 stands for any policy file that is not yet recorded, so it names no one
		// edition.
		if call.Version == 0 {
			continue
		}
		named := version{c.setup.Sources[call.Node], call.Version}
		if _, ok := meaning[named]; !ok {
			meaning[named] = edition
		}
		c.expect(OneVersion, meaning[named] == edition, call.End,
			"call %d names version %d, which is edition %d, but edition %d decided it",
			call.ID, call.Version, meaning[named], edition)
	}
}

// checkDurablePolicy requires that a control plane reports the version that it last acknowledged,
// unless a later change may have taken effect.
func checkDurablePolicy(c *checker) {
	changes := where(c.calls, func(call *history.Call) bool {
		return call.Op == history.Enforce && call.Outcome != history.NoEffect
	})
	for _, read := range c.calls {
		if read.Op != history.ReadVersion || read.Outcome != history.OK {
			continue
		}
		earlier := where(changes, func(change *history.Call) bool {
			return change.Node == read.Node && change.Start <= read.End
		})
		if len(earlier) == 0 {
			continue
		}
		if last := earlier[len(earlier)-1]; last.Outcome == history.OK && last.End < read.Start {
			c.expect(DurablePolicy, read.Version == last.Version, read.End,
				"call %d found version %d enforced, after call %d acknowledged version %d",
				read.ID, read.Version, last.ID, last.Version)
		}
	}
}
