package gateway

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/queueing"
	"github.com/weirhq/weir/internal/queue/jobs"
	"github.com/weirhq/weir/internal/testenv"
)

func TestARequestThatWasNotTakenUpCanBeRedriven(t *testing.T) {
	r := newRig(t, "", queuedRoute("attempts: 2, backoff: 1ms"), "")
	r.shop.answer(http.StatusUnauthorized)
	location := r.enqueue("/", "an order", "Authorization", "Bearer a")
	r.awaitJob(location, jobs.Dead)
	dead, err := r.DeadJobs(t.Context(), "q", 0, 10)
	r.check(err)
	r.expect("its error", dead.Jobs[0].Error, "the upstream answered 401")
	r.shop.answer(http.StatusCreated)
	_, err = r.TakeDead(t.Context(), "q", false, "", gatewayapi.DeadJobsRequest{IDs: []string{dead.Jobs[0].ID}})
	r.check(err)
	r.expect("its answer", r.awaitJob(location, jobs.Done).Response.Status, http.StatusCreated)
}

func TestARouteListsItsFinalStatuses(t *testing.T) {
	r := newRig(t, "", queuedRoute("attempts: 1, final_statuses: [404, 3xx]"), "")
	for status, want := range map[int]jobs.State{404: jobs.Done, 303: jobs.Done, 409: jobs.Done, 403: jobs.Dead} {
		r.shop.answer(status)
		r.awaitJob(r.enqueue("/", ""), want)
	}
	for _, wrong := range []string{"99", "600", "1xx", "40x", "gone"} {
		_, err := config.Parse("", fmt.Appendf(nil, "{upstreams: {shop: {url: %q}}, routes: [%s]}", r.shop.URL, queuedRoute("final_statuses: ["+wrong+"]")))
		r.expect(wrong+" is refused", strings.Contains(fmt.Sprint(err), "is not a status"), true)
	}
}

func TestOneUsersRetryAfterDelaysNoOther(t *testing.T) {
	for _, header := range []string{"Authorization", "X-Token"} {
		for _, status := range []int{http.StatusTooManyRequests, http.StatusServiceUnavailable} {
			t.Run(fmt.Sprint(header, " ", status), func(t *testing.T) {
				expectOnlyTheRefusedUserToWait(t, header, status)
			})
		}
	}
}

func expectOnlyTheRefusedUserToWait(t *testing.T, header string, status int) {
	r := newRig(t, "", queuedRoute("concurrency: 1"), "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/alice" {
			w.Header().Set("Retry-After", "3600")
			w.WriteHeader(status)
		}
	})
	r.pause(true)
	first := r.enqueue("/alice", "", header, "alice")
	for range 150 {
		r.enqueue("/alice", "", header, "alice")
	}
	bob := r.enqueue("/bob", "", header, "bob")
	r.pause(false)
	r.awaitJob(bob, jobs.Done)
	refused := r.job(first)
	r.expect("the refused job", fmt.Sprint(refused.State, " ", refused.Attempts), "queued 1")
}

func TestAnUpstreamThatRefusesAllHoldsTheQueue(t *testing.T) {
	r := newRig(t, "", queuedRoute("concurrency: 1"), "")
	r.shop.answer(http.StatusServiceUnavailable, "Retry-After", "3600")
	var last string
	for i := range 30 {
		last = r.enqueue("/", "", "Authorization", fmt.Sprint("user ", i))
	}
	testenv.Eventually(t, "the queue to wait", func() bool { return r.QueueStatuses(t.Context())[0].State == "retry_after" })
	r.expect("calls", r.shop.calls.Load(), 10)
	r.shop.answer(http.StatusOK)
	r.pause(false)
	r.awaitJob(last, jobs.Done)
}

func TestAnUnknownHeaderTellsCallersApart(t *testing.T) {
	r := newRig(t, "", queuedRoute(""), "")
	seen := map[string]bool{}
	for _, caller := range [][]string{nil, {"X-Session", "alice"}, {"X-Session", "bob"}, {"Cookie", "lang=en", "X-Who", "carol"}, {"Cookie", "lang=en", "X-Who", "dan"}} {
		headers := append([]string{queueing.KeyHeader, "k"}, caller...)
		location := r.enqueue("/", "a", headers...)
		r.expect(fmt.Sprint(caller, " has another's job"), seen[location], false)
		seen[location] = true
		retry := append([]string{"Traceparent", "2", "Cf-Ray", "2", "X-Stainless-Retry-Count", "1", "Referer", "/cart", "Amz-Sdk-Request", "attempt=2"}, headers...)
		r.expect(fmt.Sprint(caller, " again"), r.enqueue("/", "a", retry...), location)
	}
}

func TestConcurrentRepeatsDoNotFillAQueue(t *testing.T) {
	r := newRig(t, "", queuedRoute("max_depth: 60"), "")
	r.pause(true)
	var callers sync.WaitGroup
	for i := range 20 * 15 {
		callers.Go(func() {
			r.expect("a repeat", r.post("/", "a", queueing.KeyHeader, fmt.Sprint(i/15)).status, http.StatusAccepted)
		})
	}
	callers.Wait()
	r.expect("the depth", r.QueueStatuses(t.Context())[0].Depth, 20)
	r.enqueue("/", "a new order")
}
