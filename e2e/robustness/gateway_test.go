package robustness

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

// The gateway's file, and the steps that disturb its routes or wait for its traffic.

const (
	ordersPath = "/orders"
	chatPath   = "/v1/chat/completions"
)

// queueAndModels starts a backend and a provider, and returns a gateway file with a route to each.
func queueAndModels(f *fleet) string {
	f.backend = startBackend(f)
	f.provider = startProvider(f)
	return f.routes()
}

// routes gives a job about 2 seconds of attempts, so that a fault of the backend kills some jobs and
// only delays others. It has no key that the last release lacks.
func (f *fleet) routes() string {
	return fmt.Sprintf(`upstreams:
  shop: {url: %q}
  provider: {url: %q}
routes:
  - name: %s
    match: {path: %s, method: POST}
    upstream: shop
    queue: {rate: 500/s, attempts: 4, backoff: 500ms, max_backoff: 1s}
  - {name: models, match: {path: %s}, upstream: provider, llm: true}
`, f.backend.url, f.provider.url, f.queuedRoute(), ordersPath, chatPath)
}

func (f *fleet) queuedRoute() string { return fmt.Sprint("orders-", f.renames) }

func (f *fleet) gatewayFile() string { return filepath.Join(f.dir, "gateway.yaml") }

func (f *fleet) replaceGatewayFile(text string) {
	f.must(os.Rename(f.write("next.yaml", text), f.gatewayFile()))
}

func refuseJobs(status int) step {
	return step{fmt.Sprint("have the backend answer ", status), func(f *fleet) { f.backend.refusal.Store(int64(status)) }}
}

func takeJobs() step {
	return step{"have the backend take jobs again", func(f *fleet) { f.backend.refusal.Store(0) }}
}

// renameRoute does not wait for the nodes, so one may meet the new name in a reload or in a restart.
func renameRoute() step {
	return step{"rename the queued route", func(f *fleet) {
		f.renames++
		f.replaceGatewayFile(f.routes())
	}}
}

func untilRenamed() step {
	return step{"wait until every node has the route's new name", func(f *fleet) {
		for _, n := range f.nodes {
			testenv.Eventually(f.t, n.name+" to list "+f.queuedRoute(), func() bool {
				queues, err := n.queues()
				return err == nil && slices.ContainsFunc(queues, func(q queue) bool { return q.Route == f.queuedRoute() })
			})
		}
	}}
}

// untilRecorded waits for a call. It keeps a run from passing because the gateway served nothing.
func untilRecorded(what string, matches func(history.Call) bool) step {
	return step{"wait for " + what, func(f *fleet) {
		testenv.Eventually(f.t, what, func() bool { return slices.ContainsFunc(f.recorder.history().Calls, matches) })
	}}
}

func untilJobDone() step {
	return untilRecorded("a job that the backend takes", func(call history.Call) bool {
		return call.Op == history.Deliver && call.Status == http.StatusCreated
	})
}

func untilModelDenied() step {
	return untilRecorded("a call to a model that its budget denies", func(call history.Call) bool {
		return call.Op == history.AskModel && call.Outcome == history.Denied && !call.Degraded
	})
}

func untilBilled(tokens int64) step {
	return step{fmt.Sprint("wait until the provider has billed ", tokens, " tokens"), func(f *fleet) {
		testenv.Eventually(f.t, "the provider's bills", func() bool { return f.provider.billed.Load() >= tokens })
	}}
}
