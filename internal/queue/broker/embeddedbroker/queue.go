package embeddedbroker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/queue/broker"
)

// queueFiles is the state that all open handles on one queue share.
type queueFiles struct {
	syncGroup
	jobs   *streamFiles
	tables [broker.Tables]*streamFiles
	// isPrepared is true once the queue's streams exist.
	isPrepared atomic.Bool
	// handles counts the open handles.
	handles atomic.Int32
}

func (b *Broker) newQueueFiles(name string) *queueFiles {
	stream := func(suffix string) *streamFiles {
		return &streamFiles{
			root:     b.Dir,
			name:     broker.Prefix(namespace, name) + "-" + suffix,
			syncPath: b.syncPath,
			synced:   map[int]fs.FileInfo{},
		}
	}
	files := &queueFiles{jobs: stream("jobs")}
	for table := range broker.Tables {
		files.tables[table] = stream(table.String())
	}
	return files
}

func (f *queueFiles) syncAll(ctx context.Context, wanted scope) error {
	return f.sync(ctx, wanted, append(f.tables[:], f.jobs)...)
}

// Queue returns a handle on the named queue. It does no I/O.
func (b *Broker) Queue(name string) broker.Queue {
	b.mu.Lock()
	defer b.mu.Unlock()
	files := b.queues[name]
	if files == nil {
		files = b.newQueueFiles(name)
		b.queues[name] = files
	}
	files.handles.Add(1)
	return &queue{Queue: b.client.Queue(name), owner: b, files: files}
}

// sweep syncs the blocks that have been compacted, and frees the disk space of those that have been
// deleted.
func (b *Broker) sweep() error {
	if b.NoSync {
		return nil
	}
	var prepared []*queueFiles
	b.mu.Lock()
	for _, files := range b.queues {
		if files.isPrepared.Load() {
			prepared = append(prepared, files)
		}
	}
	b.mu.Unlock()
	var err error
	for _, files := range prepared {
		err = errors.Join(err, files.syncAll(context.Background(), allBlocks))
	}
	return err
}

// queue wraps a natsbroker queue, and adds syncing to disk and a check for free space.
type queue struct {
	broker.Queue
	owner   *Broker
	files   *queueFiles
	closing sync.Once
}

func (q *queue) Prepare(ctx context.Context, retentions broker.Retentions) error {
	if q.owner.server.Load() == nil {
		return *q.owner.fault.Load()
	}
	if err := q.Queue.Prepare(ctx, retentions); err != nil || q.owner.NoSync {
		return err
	}
	if err := q.files.syncAll(ctx, allFiles); err != nil {
		return fmt.Errorf("sync the queue's files: %w", err)
	}
	q.files.isPrepared.Store(true)
	return nil
}

func (q *queue) Append(ctx context.Context, data []byte) (broker.Position, error) {
	if err := q.owner.checkFreeSpace(); err != nil {
		return broker.Position{}, err
	}
	return q.Queue.Append(ctx, data)
}

func (q *queue) Sync(ctx context.Context, tables ...broker.TableName) error {
	if q.owner.NoSync {
		return nil
	}
	streams := append(make([]*streamFiles, 0, 1+broker.Tables), q.files.jobs)
	for _, table := range tables {
		streams = append(streams, q.files.tables[table])
	}
	if err := q.files.sync(ctx, newBlocks, streams...); err != nil {
		return fmt.Errorf("sync the queue's files: %w", err)
	}
	return nil
}

func (q *queue) IsShared() bool { return q.files.handles.Load() > 1 }

func (q *queue) Close() {
	q.closing.Do(func() { q.files.handles.Add(-1) })
	q.Queue.Close()
}
