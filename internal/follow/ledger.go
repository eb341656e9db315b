package follow

import (
	"crypto/sha256"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/fleet"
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

	// The rest is for whoever is reporting. dir is empty to keep nothing on disk.
	dir, source string
	files       *outbox
	number      int64
	sealedAt    time.Time
	waiting     []fleet.UsageBatch
	waitingRows int
}

func openLedger(dataDir, source string, files *outbox, logger *slog.Logger) *ledger {
	l := &ledger{source: source, files: files}
	if dataDir != "" {
		l.dir = filepath.Join(dataDir, ledgerName)
		l.waiting = readEach(l.dir, logger, "usage_unreadable", l.path)
	}
	for _, batch := range l.waiting {
		l.waitingRows += len(batch.Rows)
	}
	return l
}

// path sorts a source's batches by their numbers.
func (l *ledger) path(b fleet.UsageBatch) string {
	return filepath.Join(l.dir, fmt.Sprintf("%s-%012d.json", b.Source, b.Number))
}

func (l *ledger) add(u fleet.Usage) {
	if len(u.Tenant) > maxTenantSize {
		u.Tenant = fmt.Sprintf("%s…%.8x", strings.ToValidUTF8(u.Tenant[:maxTenantSize-20], ""), sha256.Sum256([]byte(u.Tenant)))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, isKnown := l.open[u.UsageKey]; !isKnown && len(l.open) >= maxOpenRows {
		u.Tenant, u.Model = fleet.Others, fleet.Others
	} else if l.open == nil {
		l.open = map[fleet.UsageKey]fleet.UsageCounts{}
	}
	l.open[u.UsageKey] = l.open[u.UsageKey].Plus(u.UsageCounts)
}

// seal turns what is open into batches, which never change, so that they can be sent again.
func (l *ledger) seal(isLast bool) {
	if !isLast && len(l.waiting) > 0 && (time.Since(l.sealedAt) < slowSeal || l.waitingRows >= maxSealedRows) {
		return
	}
	l.mu.Lock()
	open := l.open
	l.open = nil
	l.mu.Unlock()
	var rows []fleet.Usage
	for key, counts := range open {
		rows = append(rows, fleet.Usage{UsageKey: key, UsageCounts: counts})
	}
	for part := range slices.Chunk(rows, rowsInReport) {
		l.number++
		batch := fleet.UsageBatch{Source: l.source, Number: l.number, Rows: part}
		if l.waiting, l.waitingRows, l.sealedAt = append(l.waiting, batch), l.waitingRows+len(part), time.Now(); l.dir != "" {
			l.files.save(l.path(batch), batch)
		}
	}
}

func (l *ledger) next() []fleet.UsageBatch {
	count, rows := 0, 0
	for ; count < len(l.waiting) && (count == 0 || rows+len(l.waiting[count].Rows) <= rowsInReport); count++ {
		rows += len(l.waiting[count].Rows)
	}
	return l.waiting[:count:count]
}

// delivered takes what next gave, and reports whether more wait.
func (l *ledger) delivered(batches []fleet.UsageBatch) (more bool) {
	for _, batch := range batches {
		if l.waitingRows -= len(batch.Rows); l.dir != "" {
			l.files.remove(l.path(batch))
		}
	}
	l.waiting = slices.Clone(l.waiting[len(batches):])
	return len(l.waiting) > 0
}
