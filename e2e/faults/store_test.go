package faults

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

func TestOutages(t *testing.T) {
	for _, topology := range []struct {
		name  string
		start func(*testing.T) *testenv.Deployment
	}{
		{"primary", func(t *testing.T) *testenv.Deployment {
			return testenv.StartPrimary(t, "--appendonly", "yes", "--appendfsync", "always")
		}},
		{"sentinel", func(t *testing.T) *testenv.Deployment { return testenv.StartSentinel(t) }},
		{"cluster", func(t *testing.T) *testenv.Deployment { return testenv.StartCluster(t, true) }},
	} {
		for _, fault := range []string{"kill", "pause", "partition"} {
			t.Run(topology.name+"/"+fault, func(t *testing.T) { testOutage(t, topology.start(t), fault) })
		}
	}
}

func testOutage(t *testing.T, d *testenv.Deployment, fault string) {
	f, primary := startFleet(t, d.URL), d.Primaries[0]
	before, heal := measure(), d.Gate.Heal
	replicated := f.calls.Load()
	if d.Replica != nil {
		d.AwaitReplica(t)
	}
	switch fault {
	case "kill":
		primary.Stop(os.Kill)
		heal = func() { primary.Restart(t) }
	case "pause":
		primary.Signal(syscall.SIGSTOP)
		heal = func() { primary.Signal(syscall.SIGCONT) }
	default:
		d.Gate.Cut()
	}
	// The replica may lack each key's calls since then, and one in flight at either end.
	unreplicated := (f.calls.Load()-replicated)/(3*keys) + 2
	f.awaitOutage()
	f.serve(3 * allowance)
	// Each lost tag's probes stay until a silent connection is given up, which is 5 s at most.
	lostTags := map[int]int{1: 1, 3: 11}[len(d.Primaries)]
	before.wantFlat(t, "in the outage", 100+nodes*lostTags*int(5*time.Second/timeout), 24)

	// A Cluster's own links are not cut, so it sees no need to fail over.
	var lost int64
	if d.Replica != nil && (fault != "partition" || len(d.Primaries) == 1) {
		d.AllowFailover()
		f.awaitExactness()
		lost = unreplicated
		if !strings.Contains(d.Replica.Text(t, "INFO", "replication"), "role:master") {
			t.Error("the replica has not taken over")
		}
	}
	heal()
	f.audit(lost)
	before.wantFlat(t, "after it", 40, 24)
}

func TestRefusalsOfRedis(t *testing.T) {
	for name, commands := range map[string][2]string{
		"read only":     {"REPLICAOF 127.0.0.1 GONE", "REPLICAOF NO ONE"},
		"out of memory": {"CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"},
		"no replicas":   {"CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"},
	} {
		t.Run(name, func(t *testing.T) {
			server := testenv.StartRedis(t)
			silent := testenv.Gate(t, server.Address)
			silent.Cut()
			f := startFleet(t, server.URL())
			server.Do(t, strings.Fields(strings.Replace(commands[0], "GONE", strings.Split(silent.Address(), ":")[1], 1))...)
			f.awaitOutage()
			server.Do(t, strings.Fields(commands[1])...)
			f.audit(0)
		})
	}
}

func TestFlushedScriptsDegradeNothing(t *testing.T) {
	server := testenv.StartRedis(t)
	limiter := newLimiter(t, policyOfModes(), weir.Config{Store: server.URL(), StoreTimeout: time.Minute})
	for n := range 2 * allowance {
		server.Do(t, "SCRIPT", "FLUSH")
		if d := ask(t, limiter, request(1, 0)); d.Degraded || d.Allowed != (n < allowance) {
			t.Fatalf("call %d got %+v", n, d)
		}
	}
}

func TestStartWhileDown(t *testing.T) {
	for name, start := range map[string]func() *testenv.Deployment{
		"primary": func() *testenv.Deployment { return testenv.StartPrimary(t) },
		"cluster": func() *testenv.Deployment { return testenv.StartCluster(t, false) },
	} {
		d := start()
		for _, primary := range d.Primaries {
			primary.Stop(os.Kill)
		}
		limiter := newLimiter(t, policyOfModes(), weir.Config{Store: d.URL})
		if d := ask(t, limiter, request(2, 0)); !d.Allowed || !d.Degraded {
			t.Errorf("%s: got %+v", name, d)
		}
		for _, primary := range d.Primaries {
			primary.Restart(t)
		}
		testenv.Eventually(t, name+" to answer", func() bool { return !ask(t, limiter, request(1, 0)).Degraded })
	}
}

func TestReshardingAdmitsExactlyTheLimit(t *testing.T) {
	const tenants, perTenant, perUser, total = 8, 150, 40, 1_000_000
	d := testenv.StartCluster(t, false)
	limiter := newLimiter(t, fmt.Sprintf(`{name: all, rate: %d/365day}, {name: tenant, per: tenant, if_missing: skip, rate: %d/365day, algorithm: sliding_log},
		{name: user, per: [tenant, user], if_missing: skip, rate: %d/365day, algorithm: token_bucket}`, total, perTenant, perUser), weir.Config{Store: d.URL, StoreTimeout: time.Minute})
	var calls, generation atomic.Int64
	var admitted [4][tenants]atomic.Int64
	call := func(generation, n int64) {
		decision := ask(t, limiter, weir.Request{Attrs: weir.Attrs{"tenant", fmt.Sprint(generation, "/", n%tenants), "user", fmt.Sprint(n / tenants % 5)}})
		if decision.Degraded {
			t.Errorf("got %+v", decision)
		} else if decision.Allowed {
			admitted[generation][n%tenants].Add(1)
		}
	}
	stop := inBackground(t, callers, func(int) { call(generation.Load(), calls.Add(1)) })
	// New tenants come as the slots move, so that keys are made on both sides.
	for ; generation.Load() < 3; generation.Add(1) {
		until := calls.Load() + 200
		testenv.Eventually(t, "calls", func() bool { return calls.Load() > until })
		from, to := d.Primaries[generation.Load()], d.Primaries[(generation.Load()+1)%3]
		for _, slot := range slotsInUse(t, from) {
			testenv.MoveSlot(t, slot, from, to)
		}
	}
	stop()
	var sum int64
	for g := range generation.Load() + 1 {
		for n := range int64(tenants * 5 * perUser) {
			call(g, n)
		}
		for tenant := range tenants {
			got := admitted[g][tenant].Load()
			sum += got
			if got != perTenant {
				t.Errorf("tenant %d/%d got %d, want %d", g, tenant, got, perTenant)
			}
		}
	}
	if left := ask(t, limiter, weir.Request{Peek: true}).Remaining; int64(left) != total-sum {
		t.Errorf("%v are left in all after %d admissions", left, sum)
	}
}

func slotsInUse(t *testing.T, server *testenv.Redis) (slots []string) {
	names, _ := server.Do(t, "KEYS", "*").AsStrSlice()
	for _, name := range names {
		slot, _ := server.Do(t, "CLUSTER", "KEYSLOT", name).AsInt64()
		slots = append(slots, fmt.Sprint(slot))
	}
	if len(slots) == 0 {
		t.Fatal("a shard has no keys")
	}
	slices.Sort(slots)
	return slices.Compact(slots)
}
