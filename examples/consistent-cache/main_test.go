package main

import (
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// Besides the program's own faults, both servers crash under it.
func TestCacheAndDatabaseEndEqual(t *testing.T) {
	postgres, redis := testenv.StartPostgres(t), testenv.StartRedis(t)
	database, done := postgres.NewDatabase(t), make(chan struct{})
	go func() {
		defer close(done)
		got, err := run(t.Context(), database, redis.Address, 9*time.Second)
		if err != nil {
			t.Error(err)
		} else if got.writes.Load() < 20 || got.reads.Load() < 100 || got.slowLoads.Load() == 0 || got.crashes.Load() == 0 || got.partitions.Load() == 0 {
			t.Errorf("too little happened: %+v", got)
		}
	}()
	testenv.Eventually(t, "the nodes to be at work", func() bool {
		keys, _ := redis.Do(t, "DBSIZE").AsInt64()
		return keys > 50
	})
	time.Sleep(time.Second)
	redis.Restart(t)
	time.Sleep(time.Second)
	postgres.Crash()
	if !postgres.Resume(t) {
		t.Error("PostgreSQL did not come back")
	}
	<-done
}
