package e2e

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

func TestKillLosesNothingAcknowledged(t *testing.T) {
	t.Parallel()
	t.Run("sqlite", func(t *testing.T) { crashRepeatedly(t, startPlane(t)) })
	t.Run("postgres", func(t *testing.T) {
		crashRepeatedly(t, startPlane(t, "--database", testenv.StartPostgres(t).NewDatabase(t)))
	})
}

// crashRepeatedly kills a control plane amid changes that each take several statements:
// an apply is a version, a bypass and its enforcement, and an import is 120 rows.
func crashRepeatedly(t *testing.T, p *plane) {
	const kills, rows = 5, 120
	apply := func(n int64, answer *control.Version) bool {
		source := fmt.Sprintf("{owner: o, lookup: {table: t, by: key}, limits: [{name: a, rate: %d/s}]}", n)
		return p.call(http.MethodPost, "/v1/policy/apply", fmt.Sprintf(`{"source": %q, "reason": "r%d"}`, source, n), answer)
	}
	var sent, imported, changes atomic.Int64
	acknowledged, random := map[int64]string{}, rand.New(rand.NewPCG(5, 5))
	testenv.Equal(t, "the first version", apply(sent.Add(1), &control.Version{}), true)
	for range kills {
		var writers sync.WaitGroup
		writers.Go(func() {
			for v := new(control.Version); apply(sent.Add(1), v); changes.Add(1) {
				acknowledged[v.Number] = v.Reason
			}
		})
		writers.Go(func() {
			for n := imported.Load() + 1; ; n++ {
				csv := "key,round\n"
				for key := range rows {
					csv += fmt.Sprintf("k%d,%d\n", key, n)
				}
				if !p.call(http.MethodPost, "/v1/tables/t/import", csv, &control.Edited{}) {
					return
				}
				imported.Store(n)
			}
		})
		before, importedBefore := changes.Load(), imported.Load()
		testenv.Eventually(t, "some changes", func() bool { return changes.Load() > before+1 && imported.Load() > importedBefore })
		time.Sleep(time.Duration(random.IntN(30_000)) * time.Microsecond) // to land anywhere in a change
		p.Stop(os.Kill)
		writers.Wait()
		p.start()

		var history struct{ Versions []control.Version }
		var table struct{ Rows []policy.Row }
		testenv.Equal(t, "reading", p.call(http.MethodGet, "/v1/policy/versions?limit=1000", "", &history) && p.call(http.MethodGet, "/v1/tables/t/rows?limit=1000", "", &table), true)
		versions, log := history.Versions, p.weir(rootToken, "audit", "export")
		for number, reason := range acknowledged {
			testenv.Equal(t, "an acknowledged version", versions[int64(len(versions))-number].Reason, reason)
		}
		for i, v := range versions {
			testenv.Equal(t, fmt.Sprint("version ", v.Number), v.State, map[bool]string{true: "enforced", false: "superseded"}[i == 0])
		}
		testenv.Equal(t, "the version that answers", p.check("{}").PolicyVersion, versions[0].Number)
		testenv.Equal(t, "entries for each version", fmt.Sprint(strings.Count(log, "version_proposed"), strings.Count(log, "approval_bypassed")+1, strings.Count(log, "version_enforced")),
			fmt.Sprint(len(versions), len(versions), len(versions)))
		round := strings.Count(log, "table_imported")
		testenv.Equal(t, "rows, and no import lost", fmt.Sprint(len(table.Rows), int64(round) >= imported.Load()), fmt.Sprint(rows, true))
		for _, row := range table.Rows {
			testenv.Equal(t, "a row's import", row.Cells["round"], fmt.Sprint(round))
		}
	}
	p.weir(rootToken, "audit", "verify")
}

func TestDamagedDatabaseStopsOnlyANodeWithNoPolicy(t *testing.T) {
	t.Parallel()
	p := startPlane(t)
	p.apply("limits: [{name: a, rate: 2/s}]")
	p.Stop(syscall.SIGTERM)
	data := filepath.Join(p.dir, "weir-data")
	testenv.Equal(t, "damaging", os.WriteFile(filepath.Join(data, control.SQLiteName), []byte(strings.Repeat("damage", 999)), 0o600), nil)
	p.start()
	testenv.Equal(t, "from its copy", p.check("{}").PolicyVersion, 2)
	p.Stop(syscall.SIGTERM)
	testenv.Equal(t, "removing", os.Remove(filepath.Join(data, "last-good-policy.json")), nil)
	contains(t, failToServe(t, p.dir), "control.db: file is not a database", "weir restore")
	answer := startNode(t, p.dir, "--policy", testenv.File(t, "policy.yaml", "limits: [{name: file, rate: 2/s}]")).check("{}")
	testenv.Equal(t, "from a file", fmt.Sprint(answer.PolicyVersion, answer.Limit), "0file")
}

func TestTwoPlanesOnPostgres(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t)
	database := server.NewDatabase(t)
	first, second := startPlane(t, "--database", database), startPlane(t, "--database", database)
	n := first.follow(t.TempDir(), second.token("fleet", "node"), "--control", "http://"+second.address)
	awaitVersion := func(version int64, nodes ...*node) {
		for _, n := range nodes {
			testenv.Eventually(t, fmt.Sprint("version ", version), func() bool { return n.check(`{"peek": true}`).PolicyVersion == version })
		}
	}
	second.apply("limits: [{name: a, rate: 2/s}]")
	awaitVersion(2, first.node, n)
	// A version is in force a moment before it is on the disk.
	testenv.Eventually(t, "the copy to be saved", func() bool {
		return strings.Contains(readText(t, filepath.Join(first.dir, "weir-data", "last-good-policy.json")), "rate: 2/s")
	})
	first.Signal(syscall.SIGSTOP)
	second.apply("limits: [{name: a, rate: 3/s}]")
	awaitVersion(3, n)
	first.Stop(os.Kill)

	server.Crash()
	first.start()
	awaitVersion(2, first.node)
	output, _ := command(t, t.TempDir(), "policy", "rollback", "--admin", "http://"+second.address, "--token", rootToken).CombinedOutput()
	testenv.Equal(t, string(output), strings.Contains(string(output), "database is unavailable"), true)
	testenv.Equal(t, "PostgreSQL resumes", server.Resume(t), true)
	awaitVersion(3, first.node, second.node, n)
}
