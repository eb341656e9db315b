package model

import (
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// hadLoss reports whether the store lost data while the counter was in use.
func (c *checker) hadLoss(k *counter) bool {
	life := span{from: k.calls[0].Start}
	for _, call := range k.calls {
		life.to = max(life.to, call.End)
	}
	return anyDuring(c.losses, life)
}

// checkQuota requires that a limit which fails closed admits no more than its size, through any
// fault that loses no data.
func checkQuota(c *checker, k *counter) {
	admissions := where(k.calls, isAdmission)
	if c.hadLoss(k) || float64(len(admissions)) < k.limit.Size {
		return
	}
	c.expect(Exact, float64(len(admissions)) == k.limit.Size, admissions[len(admissions)-1].End,
		"%s: %d were admitted of %v", k.name, len(admissions), k.limit.Size)
}

// checkPermits requires that no more permits were held at once than the limit has. A permit was
// certainly held from its admission's response until its finish was sent.
func checkPermits(c *checker, k *counter) {
	if c.hadLoss(k) {
		return
	}
	released := map[int]time.Duration{}
	for _, call := range k.calls {
		if call.Op == history.Finish {
			released[call.CheckID] = call.Start
		}
	}
	admissions := where(k.calls, isAdmission)
	for _, call := range admissions {
		held := slices.DeleteFunc(slices.Clone(admissions), func(other *history.Call) bool {
			return other.End > call.End || released[other.ID] < call.End
		})
		if !c.expect(Exact, float64(len(held)) <= k.limit.Size, call.End,
			"%s: %d permits were held of %v", k.name, len(held), k.limit.Size) {
			return
		}
	}
}
