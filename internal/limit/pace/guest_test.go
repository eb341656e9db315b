package pace

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

// watchedStore counts the calls that only a node's own engine may make.
type watchedStore struct {
	*redis.Store
	ownerCalls atomic.Int64
}

func (s *watchedStore) Track(tables []store.Counted) {
	s.ownerCalls.Add(1)
	s.Store.Track(tables)
}

func (s *watchedStore) TakeLoss() (store.Loss, bool) {
	s.ownerCalls.Add(1)
	return s.Store.TakeLoss()
}

// A pacer shares its node's store. If it named the budgets to copy, the node would copy none, and if it
// took the report of a loss, the node would not log it.
func TestAPacerLeavesBudgetsToItsNode(t *testing.T) {
	counters, err := redis.Open(redis.Options{URL: testenv.StartRedis(t).URL(), Timeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	defer counters.Close()
	watched := &watchedStore{Store: counters}
	p, err := New(Options{Queue: "orders", Rate: "10/s", Concurrency: 1, Store: watched})
	if err != nil {
		t.Fatal(err)
	}
	p.Close()
	if calls := watched.ownerCalls.Load(); calls > 0 {
		t.Errorf("the pacer made %d calls about its node's budgets", calls)
	}
}
