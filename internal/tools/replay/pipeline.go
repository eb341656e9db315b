package replay

import (
	"context"

	"github.com/weirhq/weir/internal/tools/logfile"
)

const chunkSize = 1024

// chunk carries sorted entries, and the lines that were skipped among them, from the goroutine that
// reads to the goroutine that decides.
type chunk struct {
	entries []logfile.Entry
	logs    []string
	values  []logfile.Value
	skips   []Skip
}

// pipeline reads logs on a background goroutine. Chunks go to the consumer through full, and come
// back for reuse through spare.
type pipeline struct {
	filling     *chunk
	full, spare chan *chunk
}

func newPipeline() *pipeline {
	const inFlight = 8
	p := &pipeline{filling: &chunk{}, full: make(chan *chunk, inFlight+2), spare: make(chan *chunk, inFlight+1)}
	for range inFlight {
		p.spare <- &chunk{}
	}
	return p
}

func (p *pipeline) add(ctx context.Context, log string, e *logfile.Entry) error {
	c := p.filling
	from := len(c.values)
	c.values = append(c.values, e.Values...)
	c.entries = append(c.entries, logfile.Entry{Line: e.Line, Time: e.Time, Values: c.values[from:]})
	c.logs = append(c.logs, log)
	return p.sendIfFull(ctx)
}

func (p *pipeline) skip(ctx context.Context, s Skip) error {
	p.filling.skips = append(p.filling.skips, s)
	return p.sendIfFull(ctx)
}

func (p *pipeline) sendIfFull(ctx context.Context) error {
	if len(p.filling.entries)+len(p.filling.skips) < chunkSize {
		return nil
	}
	p.full <- p.filling
	select {
	case c := <-p.spare:
		*c = chunk{c.entries[:0], c.logs[:0], c.values[:0], c.skips[:0]}
		p.filling = c
	case <-ctx.Done():
		p.filling = &chunk{}
	}
	return ctx.Err()
}

// run merges the streams on a background goroutine, and calls take with each chunk until the logs
// end. If take fails, run returns at once, and the goroutine stops soon after its current read.
func (p *pipeline) run(ctx context.Context, streams []*stream, take func(*chunk) error) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for _, s := range streams {
		s.skip = func(skipped Skip) error { return p.skip(ctx, skipped) }
	}
	var readErr error
	go func() {
		defer close(p.full)
		readErr = merge(streams, func(s *stream, e *logfile.Entry) error { return p.add(ctx, s.name, e) })
		p.full <- p.filling
	}()
	for c := range p.full {
		if err := take(c); err != nil {
			return err
		}
		p.spare <- c
	}
	return readErr
}
