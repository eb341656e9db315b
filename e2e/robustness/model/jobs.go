package model

import (
	"net/http"
	"slices"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// finalStatuses are the backend's statuses, besides 2xx, that end a job.
// docs/gateway/gateway-queue.md lists them.
var finalStatuses = []int{
	http.StatusNotModified, http.StatusBadRequest, http.StatusPaymentRequired, http.StatusConflict,
	http.StatusGone, http.StatusPreconditionFailed, http.StatusUnprocessableEntity,
}

func isFinal(status int) bool { return status/100 == 2 || slices.Contains(finalStatuses, status) }

// MissingJobs returns the requests that the listing's node accepted, but that have had no final
// response from the backend and are not dead in the listing. Other nodes' jobs do not count, since
// each node has an embedded queue of its own.
func MissingJobs(calls []history.Call, listing *history.Call) []history.Call {
	isDone := map[string]bool{}
	for _, call := range calls {
		if call.Op == history.Deliver && isFinal(call.Status) {
			isDone[call.Request] = true
		}
	}
	var missing []history.Call
	for _, call := range calls {
		if isAcceptedBy(&call, listing.Node) && !isDone[call.Request] && !slices.Contains(listing.Dead, call.Job) {
			missing = append(missing, call)
		}
	}
	return missing
}

func isAcceptedBy(call *history.Call, node int) bool {
	return call.Op == history.Submit && call.Outcome == history.OK && call.Node == node
}

// checkJobs requires that every accepted job is done or dead, once its node has no more to deliver.
func checkJobs(c *checker) {
	for node := range c.setup.Sources {
		listings := where(c.calls, func(call *history.Call) bool {
			return call.Op == history.ListJobs && call.Node == node
		})
		if len(listings) == 0 {
			continue
		}
		last := listings[len(listings)-1]
		emptySince := never
		for _, listing := range listings {
			if listing.Depth > 0 {
				emptySince = never
			} else {
				emptySince = min(emptySince, listing.End)
			}
		}
		// A count may lag, so one empty listing does not prove that nothing more will be delivered.
		isDrained := c.running[node].after(emptySince, settleTime) <= last.Start

		isMissing := map[int]bool{}
		for _, job := range MissingJobs(c.recorded, last) {
			isMissing[job.ID] = true
		}
		for _, job := range where(c.calls, func(call *history.Call) bool { return isAcceptedBy(call, node) }) {
			if isMissing[job.ID] && (!isDrained || job.End > emptySince) {
				continue
			}
			c.expect(NoJobLost, !isMissing[job.ID], job.End,
				"%s got a 202 from node %d as job %s, and has had no final answer, and is neither queued nor dead",
				job.Request, node, job.Job)
		}
	}
}
