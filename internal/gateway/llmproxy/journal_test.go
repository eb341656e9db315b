package llmproxy

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestAStoredCallIsSyncedAtOnceUnlessSavesFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var j callJournal
		testenv.NoError(t, j.open(t.TempDir()))
		defer j.close()
		var saves atomic.Int64
		var result error
		go j.keepSaved(t.Context(), func(bool) error {
			saves.Add(1)
			return result
		})
		savesAfterPut := func(ticket string) int64 {
			j.put(ticket, pendingCall{Status: 200})
			synctest.Wait()
			return saves.Load()
		}
		testenv.Equal(t, "saves after the first call", savesAfterPut("a"), 1)
		result = errors.New("the disk is full")
		testenv.Equal(t, "saves after the second call", savesAfterPut("b"), 2)
		testenv.Equal(t, "saves after a failure", savesAfterPut("c"), 2)
		time.Sleep(journalTick)
		synctest.Wait()
		testenv.Equal(t, "saves after a tick", saves.Load(), 3)
	})
}
