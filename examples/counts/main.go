// Command counts takes a key on each line of its input, such as views:42 or likes:42, and adds
// them up in PostgreSQL, with one statement for thousands. It makes the tables counts and counted.
//
//	yes views:42 | head -100000 | go run ./examples/counts -database postgres://localhost/test
package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

const schema = `
CREATE TABLE IF NOT EXISTS counts (key text PRIMARY KEY, total bigint NOT NULL);
CREATE TABLE IF NOT EXISTS counted (job text PRIMARY KEY, at timestamptz NOT NULL DEFAULT now())`

// flush adds a batch of jobs to the counts. It leaves out the jobs that have been counted before,
// since a crash delivers some twice. If a small overcount does not matter, do without the table
// counted, which has a row for each job.
const flush = `
WITH batch AS (SELECT DISTINCT * FROM unnest($1::text[], $2::text[]) AS batch (job, key)),
fresh AS (INSERT INTO counted (job) SELECT job FROM batch ON CONFLICT DO NOTHING RETURNING job)
INSERT INTO counts SELECT key, count(*) FROM batch JOIN fresh USING (job) GROUP BY key ORDER BY key
ON CONFLICT (key) DO UPDATE SET total = counts.total + excluded.total`

// forget deletes old rows of the table counted. A row must outlast the time in which its job can be
// delivered again, which is the job's deadline plus the time that a dead job is kept.
const forget = `DELETE FROM counted WHERE at < now() - interval '16 days'`

func main() {
	database := flag.String("database", "postgres://localhost/postgres", "the `URL` of PostgreSQL")
	dir := flag.String("dir", "counts-data", "the `folder` for the queue")
	flag.Parse()
	flushes, err := run(context.Background(), *database, *dir, os.Stdin)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("flushed in", flushes, "statements")
}

// add counts the batch in one statement. Its single result stands for the whole batch.
func add(ctx context.Context, db *pgxpool.Pool, batch []queue.Job) []queue.Result {
	var jobs, keys []string
	for _, job := range batch {
		jobs = append(jobs, job.Key)
		keys = append(keys, string(job.Body))
	}
	_, err := db.Exec(ctx, flush, jobs, keys)
	return []queue.Result{{Err: err}}
}

// run counts the input's lines, and returns the number of statements that it took. It blocks until
// the input has ended and the queue is empty.
func run(ctx context.Context, database, dir string, input io.Reader) (flushes int, err error) {
	db, err := pgxpool.New(ctx, database)
	if err != nil {
		return 0, err
	}
	defer db.Close()
	if _, err := db.Exec(ctx, schema+";"+forget); err != nil {
		return 0, err
	}
	engine, err := embedded.Open(embedded.Options{Dir: dir})
	if err != nil {
		return 0, err
	}
	defer engine.Close()
	events, err := queue.Open(queue.Options{Engine: engine, Name: "counts", Keep: -1})
	if err != nil {
		return 0, err
	}
	defer events.Close()

	working, stop := context.WithCancel(ctx)
	var worker errgroup.Group
	handle := func(ctx context.Context, batch []queue.Job) []queue.Result {
		flushes++
		return add(ctx, db, batch)
	}
	batching := queue.Batching{Size: 2000, Wait: time.Second}
	worker.Go(func() error { return events.WorkBatches(working, queue.WorkOptions{Concurrency: 1}, batching, handle) })
	err = feed(ctx, events, input)
	if err == nil {
		err = awaitEmpty(ctx, events)
	}
	stop()
	err = errors.Join(err, worker.Wait())
	return flushes, err
}

// awaitEmpty blocks until the queue has no job left. It fails as soon as a job is dead.
func awaitEmpty(ctx context.Context, events *queue.Queue) error {
	for {
		stats, err := events.Stats(ctx)
		switch {
		case err != nil:
			return err
		case stats.Dead > 0:
			return errors.New("some keys could not be counted, and are among the queue's dead jobs")
		case stats.Depth == 0:
			return nil
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// feed enqueues a job for each line of the input. It enqueues many at once, as a server's handlers
// would.
func feed(ctx context.Context, events *queue.Queue, input io.Reader) error {
	sending, ctx := errgroup.WithContext(ctx)
	sending.SetLimit(64)
	lines := bufio.NewScanner(input)
	for number := 1; lines.Scan() && ctx.Err() == nil; number++ {
		key := bytes.Clone(bytes.TrimSpace(lines.Bytes()))
		sending.Go(func() (err error) {
			if len(key) > 200 || !utf8.Valid(key) || bytes.ContainsRune(key, 0) {
				return fmt.Errorf("line %d is not a key of up to 200 bytes of UTF-8", number)
			}
			if len(key) > 0 {
				_, err = events.Enqueue(ctx, key)
			}
			return err
		})
	}
	return errors.Join(sending.Wait(), lines.Err())
}
