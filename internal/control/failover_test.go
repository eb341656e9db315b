package control

import (
	"testing"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/testenv"
)

func TestNodesFetchEverythingAfterAFailoverThatLostChanges(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t)
	options := Options{Database: server.NewDatabase(t)}
	// Each call has a control plane of its own, and so new connections.
	applyAndWatch := func(rate int, cursor fleet.Cursor) fleet.State {
		t.Helper()
		p, err := Open(options)
		if err != nil {
			t.Fatal(err)
		}
		defer p.Close()
		if _, err := p.Apply(t.Context(), root, atRate(rate)); err != nil {
			t.Fatal(err)
		}
		state, err := p.Watch(t.Context(), cursor)
		if err != nil {
			t.Fatal(err)
		}
		return state
	}
	applyAndWatch(1, fleet.Cursor{})
	failOver := server.LaggingReplica(t)
	lost := applyAndWatch(2, fleet.Cursor{})
	failOver()

	next := applyAndWatch(3, fleet.Cursor{Epoch: lost.Epoch, Revision: lost.Revision})
	if next.Revision != lost.Revision {
		t.Fatalf("the replica is at revision %d, and did not reuse %d", next.Revision, lost.Revision)
	}
	if !next.Whole || next.Release == nil || next.Release.Enforced.Source != atRate(3).Source {
		t.Errorf("a node that has the lost change got %+v", next)
	}
	if later := applyAndWatch(4, fleet.Cursor{Epoch: next.Epoch, Revision: next.Revision}); later.Whole {
		t.Error("nodes fetch everything again, with no failover")
	}
}
