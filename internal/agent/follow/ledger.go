package follow

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
)

const (
	ledgerName = "usage"
	// maxOpenRows bounds the sums that are not yet in a batch. Calls that would need more rows are
	// summed under the tenant and model fleet.Others.
	maxOpenRows = 100_000
	// maxWaitingRows is the number of undelivered rows at which no more batches are made.
	maxWaitingRows = 500_000
	// maxReportRows is the most rows in one batch, and in one report.
	maxReportRows = 1000
	// maxTenantSize is the length in bytes above which a tenant's name is shortened.
	maxTenantSize = 200
	// backlogInterval is the least time between new batches while older ones are undelivered.
	backlogInterval = time.Minute
	// keepLogFor is how long a call log is kept after its calls have been saved in batches. The
	// gateway syncs its own record that a call has ended, and until then a power cut makes it report
	// the call again.
	keepLogFor = 30 * time.Second
)

// ledger sums the usage of models until it is delivered. Calls are summed in the field open, and
// then moved into numbered batches. Each undelivered batch has a file.
type ledger struct {
	mu   sync.Mutex
	open map[fleet.UsageKey]fleet.UsageCounts
	// log is the on-disk record of the calls that are not yet in a batch. number is the number of
	// the latest batch.
	log    callLog
	number int64
	// recovered is the set of the ids of the calls in the logs that earlier processes left.
	recovered map[string]bool

	// mu does not guard the fields below. dir, source and files never change, and the others belong
	// to the goroutine that is sending a report. If dir is empty, nothing is kept on disk.
	dir, source string
	files       *outbox
	batchedAt   time.Time
	waiting     []fleet.UsageBatch
	waitingRows int
	// savedLogs has, by path, when the calls of each log that is still kept were saved in batches.
	savedLogs map[string]time.Time
}

// openLedger returns a ledger that holds any usage that earlier processes left undelivered in
// dataDir.
func openLedger(dataDir, source string, files *outbox, logger *slog.Logger) *ledger {
	l := &ledger{source: source, files: files, savedLogs: map[string]time.Time{}}
	if dataDir != "" {
		l.dir = filepath.Join(dataDir, ledgerName)
		l.log.syncFile = (*os.File).Sync
		l.log.onSyncError = files.onError
		l.waiting = readJSONFiles(l.dir, logger, "usage_unreadable", l.path)
		l.recoverCalls(logger)
	}
	for _, batch := range l.waiting {
		l.waitingRows += len(batch.Rows)
	}
	return l
}

// recoverCalls makes batches of the calls that a killed process had logged but not yet put in a
// batch.
func (l *ledger) recoverCalls(logger *slog.Logger) {
	var batches []fleet.UsageBatch
	batches, l.recovered = readCallLogs(l.dir, logger)
	for _, batch := range batches {
		isSame := func(saved fleet.UsageBatch) bool { return l.path(saved) == l.path(batch) }
		if !slices.ContainsFunc(l.waiting, isSame) {
			l.waiting = append(l.waiting, batch)
			l.files.save(l.path(batch), batch)
		}
	}
	slices.SortFunc(l.waiting, func(a, b fleet.UsageBatch) int { return strings.Compare(l.path(a), l.path(b)) })
}

// path returns the name of a batch's file. The names of one source sort by batch number.
func (l *ledger) path(b fleet.UsageBatch) string {
	return filepath.Join(l.dir, fmt.Sprintf("%s-%012d.json", b.Source, b.Number))
}

// add counts one call, unless an earlier process has. With a data dir, it logs the call before it
// returns, so that the call survives a crash of the process, and starts to sync the log in the
// background.
func (l *ledger) add(u fleet.Usage) {
	if len(u.Tenant) > maxTenantSize {
		// The hash keeps apart tenants whose names start alike.
		prefix := strings.ToValidUTF8(u.Tenant[:maxTenantSize-20], "")
		u.Tenant = fmt.Sprintf("%s…%.8x", prefix, sha256.Sum256([]byte(u.Tenant)))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.recovered[u.Call] {
		return
	}
	if _, isKnown := l.open[u.UsageKey]; !isKnown && len(l.open) >= maxOpenRows {
		u.Tenant = fleet.Others
		u.Model = fleet.Others
	} else if l.open == nil {
		l.open = map[fleet.UsageKey]fleet.UsageCounts{}
	}
	l.open[u.UsageKey] = l.open[u.UsageKey].Plus(u.UsageCounts)
	if l.dir == "" {
		return
	}
	first := fleet.UsageBatch{Source: l.source, Number: l.number + 1}
	if err := l.log.append(callLogPath(l.path(first)), first, u); err != nil {
		l.files.onError(err)
	}
}

// splitIntoBatches splits sums into batches with first's source, numbered from first's number. The
// same sums always give the same batches.
func splitIntoBatches(first fleet.UsageBatch, sums map[fleet.UsageKey]fleet.UsageCounts) (batches []fleet.UsageBatch) {
	var rows []fleet.Usage
	for key, counts := range sums {
		rows = append(rows, fleet.Usage{UsageKey: key, UsageCounts: counts})
	}
	slices.SortFunc(rows, func(a, b fleet.Usage) int {
		return cmp.Or(cmp.Compare(a.Hour, b.Hour), cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Model, b.Model),
			cmp.Compare(a.Route, b.Route), cmp.Compare(a.Upstream, b.Upstream), cmp.Compare(a.Unit, b.Unit))
	})
	for part := range slices.Chunk(rows, maxReportRows) {
		number := first.Number + int64(len(batches))
		batches = append(batches, fleet.UsageBatch{Source: first.Source, Number: number, Rows: part})
	}
	return batches
}

// makeBatches moves the sums so far into new batches. A batch never changes, so it is safe to send again.
// While there is a backlog, batches are made less often or not at all, unless isLast is true.
func (l *ledger) makeBatches(isLast bool) {
	defer l.removeSavedLogs(isLast)
	if !isLast && len(l.waiting) > 0 &&
		(time.Since(l.batchedAt) < backlogInterval || l.waitingRows >= maxWaitingRows) {
		return
	}
	l.mu.Lock()
	open := l.open
	first := fleet.UsageBatch{Source: l.source, Number: l.number + 1}
	l.open = nil
	l.number += int64((len(open) + maxReportRows - 1) / maxReportRows)
	l.log.close()
	l.mu.Unlock()

	isSaved := l.dir != "" && len(open) > 0
	for _, batch := range splitIntoBatches(first, open) {
		l.waiting = append(l.waiting, batch)
		l.waitingRows += len(batch.Rows)
		l.batchedAt = time.Now()
		if l.dir == "" {
			continue
		}
		isWritten := l.files.save(l.path(batch), batch)
		isSaved = isSaved && isWritten
	}
	if isSaved {
		l.savedLogs[callLogPath(l.path(first))] = time.Now()
	}
}

// removeSavedLogs removes the logs that have been kept for keepLogFor, or all of them if isLast is
// true.
func (l *ledger) removeSavedLogs(isLast bool) {
	for path, saved := range l.savedLogs {
		if isLast || time.Since(saved) >= keepLogFor {
			l.files.remove(path)
			delete(l.savedLogs, path)
		}
	}
}

// next returns the oldest undelivered batches, as many as fit in one report.
func (l *ledger) next() []fleet.UsageBatch {
	count := 0
	rows := 0
	for _, batch := range l.waiting {
		rows += len(batch.Rows)
		if count > 0 && rows > maxReportRows {
			break
		}
		count++
	}
	return l.waiting[:count:count]
}

// delivered removes the batches that next returned, and reports whether more are waiting.
func (l *ledger) delivered(batches []fleet.UsageBatch) (more bool) {
	for _, batch := range batches {
		l.waitingRows -= len(batch.Rows)
		if l.dir == "" {
			continue
		}
		if log := callLogPath(l.path(batch)); l.savedLogs[log].IsZero() {
			l.files.remove(log)
		}
		l.files.remove(l.path(batch))
	}
	l.waiting = slices.Clone(l.waiting[len(batches):])
	return len(l.waiting) > 0
}
