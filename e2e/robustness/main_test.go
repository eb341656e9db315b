// Package robustness runs fleets of real processes through seeded schedules of faults, records every
// call, and has an independent model check the record against docs/internals/guarantees.md.
//
// The parts know little of each other. A workload (workload_*_test.go) makes calls and records them.
// A step (faults_test.go, rollouts_test.go) disturbs the fleet, and episodes_test.go strings steps
// into schedules. The package model reads only the history.
package robustness

import (
	"flag"
	"os"
	"testing"
	_ "time/tzdata" // as the command has it

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/weirhq/weir/internal/app/cli"
)

var (
	binary      = flag.String("weir", "", "the absolute `path` of the binary under test (default: this tree's code)")
	seed        = flag.Uint64("seed", 0, "the seed that TestSeed replays, or the first of TestLong and TestSoak")
	longFor     = flag.Duration("long", 0, "how long TestLong tries new seeds")
	soakFor     = flag.Duration("soak", 0, "how long TestSoak loads its nodes")
	wantCaught  = flag.Bool("want-caught", false, "make TestPastFaults pass only if the binary has each fault")
	historyFile = flag.String("history", "", "the kept history that TestHistory checks again")
)

// TestMain puts this binary on the PATH as weir, so that under -race the nodes are checked for races too.
func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"weir": func() { os.Exit(cli.Main()) }})
}
