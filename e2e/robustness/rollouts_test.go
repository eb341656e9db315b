package robustness

import (
	"fmt"
	"net/http"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

// The steps here change the policy through the control plane, if the fleet has one, and in the file.

func (f *fleet) hasControlPlane() bool { return f.nodes[0].role == controlPlane }

func (f *fleet) proposal(edition int) object {
	return object{"source": f.policy(edition), "reason": "a robustness run"}
}

// enforce makes a call that must enforce the edition, and records its acknowledgement.
func (f *fleet) enforce(edition int, path string, body object) {
	f.recordVersion(history.Call{Op: history.Enforce, Editions: []int{edition}}, http.MethodPost, path, body)
}

func (f *fleet) recordVersion(call history.Call, method, path string, body object) {
	if !f.hasControlPlane() {
		return
	}
	var answer struct{ Version int }
	call.Start = f.recorder.now()
	f.must(f.nodes[0].ask(method, path, body, &answer))
	call.Outcome = history.OK
	call.Version = answer.Version
	f.recorder.addCall(&call)
}

func apply(edition int) step {
	return step{fmt.Sprint("apply edition ", edition), func(f *fleet) {
		f.replacePolicyFile(f.policy(edition))
		f.enforce(edition, "/v1/policy/apply", f.proposal(edition))
		f.enforced = append(f.enforced, edition)
	}}
}

// rollOut takes an edition through shadow and canary. The file is broken meanwhile, and then replaced.
func rollOut(edition int) step {
	return step{fmt.Sprint("roll edition ", edition, " out by stages"), func(f *fleet) {
		const stageTime = time.Second
		f.replacePolicyFile("limits: [{")
		if f.hasControlPlane() {
			plane := f.nodes[0]
			var proposed struct{ Version int }
			f.must(plane.ask(http.MethodPost, "/v1/policy/versions", f.proposal(edition), &proposed))
			path := fmt.Sprint("/v1/policy/versions/", proposed.Version)
			f.must(plane.ask(http.MethodPost, path+"/promote", object{"to": "shadow"}, nil))
			time.Sleep(stageTime)
			f.must(plane.ask(http.MethodPost, path+"/approve", object{"self_approve": true, "reason": "a robustness run"}, nil))
			f.must(plane.ask(http.MethodPost, path+"/promote", object{"to": "canary", "percent": 50, "by": "key", "error_budget": 0.9}, nil))
			time.Sleep(stageTime)
			f.enforce(edition, path+"/promote", object{"to": "enforce"})
		} else {
			time.Sleep(stageTime)
		}
		f.replacePolicyFile(f.policy(edition))
		f.enforced = append(f.enforced, edition)
	}}
}

func rollBack() step {
	return step{"roll back", func(f *fleet) {
		f.enforced = f.enforced[:len(f.enforced)-1]
		edition := f.enforced[len(f.enforced)-1]
		f.replacePolicyFile(f.policy(edition))
		f.enforce(edition, "/v1/policy/rollback", object{})
	}}
}

func readVersion() step {
	return step{"read the enforced version", func(f *fleet) {
		f.recordVersion(history.Call{Op: history.ReadVersion}, http.MethodGet, "/v1/policy/status", nil)
	}}
}

func converge() step {
	return step{"wait until every node has the policy", func(f *fleet) {
		edition := int64(f.enforced[len(f.enforced)-1])
		for _, n := range f.nodes {
			testenv.Eventually(f.t, fmt.Sprint(n.name, " to enforce edition ", edition), func() bool {
				return n.edition.Load() == edition || n.process().Exited()
			})
			n.requireAlive()
		}
	}}
}
