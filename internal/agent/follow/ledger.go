package follow

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
)

const (
	ledgerName = "usage"
	// Beyond maxOpenRows, calls are summed under a tenant and a model named others.
	maxOpenRows, maxSealedRows = 100_000, 500_000
	rowsInReport               = 1000
	maxTenantSize              = 200
	// slowSeal is the pace of new files while older ones wait.
	slowSeal = time.Minute
)

// ledger sums the usage of models, and has a file for each batch of it that is not yet delivered.
type ledger struct {
	mu   sync.Mutex
	open map[fleet.UsageKey]fleet.UsageCounts
	// log has the open calls, and number is that of the last batch before them.
	log    callLog
	number int64

	// The rest is for whoever is reporting. dir is empty to keep nothing on disk.
	dir, source string
	files       *outbox
	sealedAt    time.Time
	waiting     []fleet.UsageBatch
	waitingRows int
}

func openLedger(dataDir, source string, files *outbox, logger *slog.Logger) *ledger {
	l := &ledger{source: source, files: files}
	if dataDir != "" {
		l.dir = filepath.Join(dataDir, ledgerName)
		l.waiting = readEach(l.dir, logger, "usage_unreadable", l.path)
		l.recoverCalls(logger)
	}
	for _, batch := range l.waiting {
		l.waitingRows += len(batch.Rows)
	}
	return l
}

// path sorts a source's batches by their numbers.
// recoverCalls adds the batches that a run which was killed had yet to make.
func (l *ledger) recoverCalls(logger *slog.Logger) {
	for _, batch := range readCallLogs(l.dir, logger) {
		if !slices.ContainsFunc(
			l.waiting,
			func(saved fleet.UsageBatch) bool { return l.path(saved) == l.path(batch) },
		) {
			l.waiting = append(l.waiting, batch)
			l.files.save(l.path(batch), batch)
		}
	}
	slices.SortFunc(l.waiting, func(a, b fleet.UsageBatch) int { return strings.Compare(l.path(a), l.path(b)) })
}

func (l *ledger) path(b fleet.UsageBatch) string {
	return filepath.Join(l.dir, fmt.Sprintf("%s-%012d.json", b.Source, b.Number))
}

// add returns once the call would outlive the process.
func (l *ledger) add(u fleet.Usage) {
	if len(u.Tenant) > maxTenantSize {
		u.Tenant = fmt.Sprintf(
			"%s…%.8x",
			strings.ToValidUTF8(u.Tenant[:maxTenantSize-20], ""),
			sha256.Sum256([]byte(u.Tenant)),
		)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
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

// inBatches numbers them from the first one on. The same sums always give the same batches.
func inBatches(first fleet.UsageBatch, sums map[fleet.UsageKey]fleet.UsageCounts) (batches []fleet.UsageBatch) {
	var rows []fleet.Usage
	for key, counts := range sums {
		rows = append(rows, fleet.Usage{UsageKey: key, UsageCounts: counts})
	}
	slices.SortFunc(rows, func(a, b fleet.Usage) int {
		return cmp.Or(cmp.Compare(a.Hour, b.Hour), cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Model, b.Model),
			cmp.Compare(a.Route, b.Route), cmp.Compare(a.Upstream, b.Upstream), cmp.Compare(a.Unit, b.Unit))
	})
	for part := range slices.Chunk(rows, rowsInReport) {
		batches = append(
			batches,
			fleet.UsageBatch{Source: first.Source, Number: first.Number + int64(len(batches)), Rows: part},
		)
	}
	return batches
}

// seal turns what is open into batches, which never change, so that they can be sent again.
func (l *ledger) seal(isLast bool) {
	if !isLast && len(l.waiting) > 0 && (time.Since(l.sealedAt) < slowSeal || l.waitingRows >= maxSealedRows) {
		return
	}
	l.mu.Lock()
	open := l.open
	first := fleet.UsageBatch{Source: l.source, Number: l.number + 1}
	l.open = nil
	l.number += int64((len(open) + rowsInReport - 1) / rowsInReport)
	l.log.close()
	l.mu.Unlock()

	isSaved := l.dir != "" && len(open) > 0
	for _, batch := range inBatches(first, open) {
		l.waiting = append(l.waiting, batch)
		l.waitingRows += len(batch.Rows)
		l.sealedAt = time.Now()
		if l.dir != "" && !l.files.save(l.path(batch), batch) {
			isSaved = false
		}
	}
	if isSaved {
		l.files.remove(callLogPath(l.path(first)))
	}
}

func (l *ledger) next() []fleet.UsageBatch {
	count := 0
	rows := 0
	for ; count < len(l.waiting) && (count == 0 || rows+len(l.waiting[count].Rows) <= rowsInReport); count++ {
		rows += len(l.waiting[count].Rows)
	}
	return l.waiting[:count:count]
}

// delivered takes what next gave, and reports whether more wait.
func (l *ledger) delivered(batches []fleet.UsageBatch) (more bool) {
	for _, batch := range batches {
		l.waitingRows -= len(batch.Rows)
		if l.dir != "" {
			l.files.remove(callLogPath(l.path(batch)))
			l.files.remove(l.path(batch))
		}
	}
	l.waiting = slices.Clone(l.waiting[len(batches):])
	return len(l.waiting) > 0
}
