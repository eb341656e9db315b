package budgets_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

func stopRedis(server *testenv.Redis, nodes ...*node) {
	server.Stop(os.Kill)
	for _, n := range nodes {
		n.awaitOutage()
	}
}

func TestAnOutageAdmitsAtMostAHundredthMore(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	nodes := startFleet(t, server.URL(), "rate: 900/month", 3)
	for _, n := range nodes {
		n.spend("spent", 1)
	}
	nodes[0].spend("spent", 897)
	stopRedis(server, nodes...)
	testenv.Equal(t, "at a cost of 900", offerAll(nodes, "spent", 2, 900)+offerAll(nodes, "fresh", 2, 900), 0)
	if admitted := offerAll(nodes, "spent", 1000, 1); admitted > 9 {
		t.Errorf("%d were admitted of a budget that was spent", admitted)
	}
	testenv.Equal(t, "of a fresh budget", offerAll(nodes, "fresh", 1000, 1), 9)
}

func TestRestartsInAnOutageGiveNothingAndForgetNothing(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	nodes := startFleet(t, server.URL(), "rate: 3000/month", 3)
	nodes[0].spend("spent", 3000)
	testenv.Equal(t, "left", offerAll(nodes, "spent", 1, 1), 0)
	stopRedis(server, nodes...)
	testenv.Equal(t, "early in the outage", offerAll(nodes, "owing", 100, 1), 30)
	for range 2 {
		for _, n := range nodes {
			n.restart()
		}
		testenv.Equal(t, "after restarts", offerAll(nodes, "spent", 100, 1)+offerAll(nodes, "owing", 100, 1), 0)
	}
	testenv.Equal(t, "of a fresh budget, by the size of the fleet", offerAll(nodes, "fresh", 100, 1), 30)

	server.Restart(t)
	nodes[0].awaitLeft("owing", 2970)
	for _, n := range nodes {
		n.restart()
	}
	time.Sleep(500 * time.Millisecond)
	testenv.Equal(t, "left after further restarts", nodes[0].left("owing"), 2970)
}

func TestShortLimitsSurviveARestartInAnOutage(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	nodes := startFleet(t, server.URL(), "rate: 30/h", 3)
	n := nodes[0]
	n.spend("spent", 30)
	stopRedis(server, n)
	testenv.Equal(t, "its share", n.offer("early", 100, 1), 10)
	n.restart()
	testenv.Equal(t, "of what it last saw spent", n.offer("spent", 100, 1), 0)
	testenv.Equal(t, "of its spent share", n.offer("early", 100, 1), 0)
	testenv.Equal(t, "of a fresh share", n.offer("late", 100, 1), 10)
}

func TestANodeThatIsAloneAdmitsExactlyWhatIsLeft(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	n := startFleet(t, server.URL(), "rate: 100/month", 1)[0]
	n.spend("partly", 40)
	stopRedis(server, n)
	testenv.Equal(t, "of a fresh budget", n.offer("fresh", 200, 1), 100)
	testenv.Equal(t, "before a restart", n.offer("partly", 25, 1), 25)
	n.restart()
	testenv.Equal(t, "after it", n.offer("partly", 200, 1), 35)

	server.Restart(t)
	for end := time.Now().Add(time.Second); time.Now().Before(end); {
		testenv.Equal(t, "as Redis returns", n.offer("partly", 1, 1), 0)
	}
	n.awaitLeft("partly", 0)
}

func TestANodeThatWasAloneLearnsOfASecondAtOnce(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	first := startFleet(t, server.URL(), "rate: 100/month", 1)[0]
	startNode(t, server.URL(), "rate: 100/month").spend("acme", 100)
	stopRedis(server, first)
	if admitted := first.offer("acme", 200, 1); admitted > 1 {
		t.Errorf("%d were admitted of a budget that was spent", admitted)
	}
}

func TestANodeThatWasNeverCountedAdmitsOneRequest(t *testing.T) {
	t.Parallel()
	n := startNode(t, "redis://"+testenv.FreeAddress(t), "rate: 1M/month")
	testenv.Equal(t, "admitted", n.offer("acme", 100, 1), 1)
}

func TestADamagedFileStopsTheStartAndIsLeftAlone(t *testing.T) {
	t.Parallel()
	n := startNode(t, testenv.StartRedis(t).URL(), "rate: 100/month")
	n.spend("acme", 60)
	n.stop()
	for _, name := range []string{"budgets.checkpoint", "debts.journal", "last-seen.journal", "emergency.snapshot"} {
		path := filepath.Join(n.config.DataDir, name)
		good, err := os.ReadFile(path)
		testenv.Equal(t, "error", err, nil)
		testenv.Equal(t, "error", os.WriteFile(path, []byte("damaged"), 0o600), nil)
		if _, err := weir.New(n.config); err == nil || !strings.Contains(err.Error(), name) {
			t.Fatalf("with %s damaged: %v", name, err)
		}
		after, _ := os.ReadFile(path)
		testenv.Equal(t, name, string(after), "damaged")
		testenv.Equal(t, "error", os.WriteFile(path, good, 0o600), nil)
	}
	n.start()
	testenv.Equal(t, "left", n.left("acme"), 40)
}

func TestADataDirHasOneLimiter(t *testing.T) {
	t.Parallel()
	n := startNode(t, testenv.StartRedis(t).URL(), "rate: 100/month")
	if _, err := weir.New(n.config); err == nil || !strings.Contains(err.Error(), "own data dir") {
		t.Errorf("got %v", err)
	}
}

func TestANodeThatWasLongStoppedNoLongerTakesItselfToBeAlone(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	first := startFleet(t, server.URL(), "rate: 100/month", 1)[0]
	stopRedis(server, first)
	first.stop()
	stopped := time.Now()

	server.Restart(t)
	second := startNode(t, server.URL(), "rate: 100/month")
	second.spend("acme", 100)
	stopRedis(server, second)
	time.Sleep(time.Until(stopped.Add(10 * time.Second)))
	first.start()
	if admitted := first.offer("acme", 200, 1); admitted > 1 {
		t.Errorf("%d were admitted of a budget that was spent", admitted)
	}
}

func TestAnIdleNodeSeldomWrites(t *testing.T) {
	t.Parallel()
	n := startFleet(t, testenv.StartRedis(t).URL(), "rate: 100/month", 1)[0]
	sizes := map[int64]bool{}
	for range 20 {
		time.Sleep(200 * time.Millisecond)
		file, err := os.Stat(filepath.Join(n.config.DataDir, "budgets.checkpoint"))
		if err != nil {
			t.Fatal(err)
		}
		sizes[file.Size()] = true
	}
	// The node may still be settling, and the minute may turn.
	if len(sizes) > 3 {
		t.Errorf("in 4 idle seconds the checkpoint had the sizes %v", sizes)
	}
}

func TestANodeThatStartsAfterAnOutageReleasesNoBurst(t *testing.T) {
	const limit = "rate: 20/s, burst: 1000"
	starts := map[string]func(*testing.T, *testenv.Redis, *node) *node{
		"a new node": func(t *testing.T, server *testenv.Redis, old *node) *node {
			server.Restart(t)
			old.left("acme")
			time.Sleep(time.Second)
			return startNode(t, server.URL(), limit)
		},
		"a restart while a key presses after the ramp": func(t *testing.T, server *testenv.Redis, old *node) *node {
			server.Restart(t)
			for end := time.Now().Add(11 * time.Second); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
				old.offer("acme", 5, 1)
			}
			old.restart()
			return old
		},
		"a node that was stopped when Redis returned": func(t *testing.T, server *testenv.Redis, old *node) *node {
			old.stop()
			server.Restart(t)
			old.start()
			return old
		},
	}
	for name, start := range starts {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			old := startNode(t, server.URL(), limit)
			stopRedis(server, old)
			if admitted := start(t, server, old).offer("acme", 500, 1); admitted > 150 {
				t.Errorf("%d of a burst of 500 were admitted", admitted)
			}
		})
	}
}
