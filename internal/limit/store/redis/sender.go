package redis

import (
	"context"
	"errors"
	"sync"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/store"
)

// sender makes the script calls of one batch after another. It is not safe for concurrent use.
type sender struct {
	store *Store
	// encoders has an encoder for each call of the batch, and more from earlier batches.
	encoders []*encoder
}

// call makes the script calls for the batch's steps, and sets the lanes' results. It
// repeats a call only if Redis says that nothing was charged. If p is not nil, the lanes that can
// share a wide call to p do so, and call reports false if that call failed.
//
// The batch's timer enforces the deadline, and not ctx, because the client sends a command even after
// its context has ended.
func (s *sender) call(ctx context.Context, b *batch, p *primary) (keepsWide bool) {
	lanes := b.lanes
	client, err := s.store.connection.client()
	if err != nil {
		s.setResults(b, lanes, 0, err)
		return true
	}
	var wide laneSet
	if p != nil && p.cluster == client {
		wide = lanes & p.lanes &^ b.narrow
	}
	if !wide.hasSeveral() {
		s.callEach(ctx, client, b, lanes, 0)
		return true
	}

	// The other lanes' calls share the wide call's round trip.
	var others sync.WaitGroup
	e := s.encoder(0)
	if lanes != wide {
		others.Go(func() { s.callEach(ctx, client, b, lanes&^wide, 1) })
	}
	err = s.callAlone(ctx, p.client, b, e, wide)
	others.Wait()
	if redisconn.ErrorCode(err) == "NOTLOCAL" {
		s.callEach(ctx, client, b, wide, 0)
	}
	return err == nil
}

// callEach makes a call for each of the lanes, all in one pipeline. It uses the encoders from that
// index on.
func (s *sender) callEach(ctx context.Context, client rueidis.Client, b *batch, lanes laneSet, from int) {
	if !lanes.hasSeveral() {
		_ = s.callAlone(ctx, client, b, s.encoder(from), lanes) // the lane's result has the error
		return
	}
	at := s.store.clocks()
	var commands rueidis.Commands
	for lane := range lanes.all {
		e := s.encoder(from + len(commands))
		k := s.store.lanes[lane].keeper
		e.encode(b, 1<<lane, k, at)
		if len(e.keys) == 0 {
			// The client panics if a pipeline for several slots has a command with no key.
			e.keys = append(e.keys, k.marker)
		}
		commands = append(commands, mainScript().command(client, e.keys, e.argumentTexts()))
	}
	for i, result := range client.DoMulti(ctx, commands...) {
		e := s.encoder(from + i)
		reply, err := result.AsBytes()
		if needsRepeat(s.takeReply(b, e, at, reply, err)) {
			_ = s.callAlone(ctx, client, b, e, e.lanes) // the lane's result has the error
		}
	}
}

// needsRepeat reports whether a call charged nothing, and will succeed if callAlone makes it again.
func needsRepeat(err error) bool {
	return err != nil && (errors.Is(err, errClockMissed) || redisconn.ErrorCode(err) == "NOSCRIPT")
}

// callAlone makes one call for the lanes, sets their results, and returns their error.
func (s *sender) callAlone(ctx context.Context, client rueidis.Client, b *batch, e *encoder, lanes laneSet) error {
	attempt := func() error {
		at := s.store.clocks()
		e.encode(b, lanes, s.store.lanes[lanes.first()].keeper, at)
		reply, err := mainScript().run(ctx, client, e.keys, e.argumentTexts()).AsBytes()
		return s.takeReply(b, e, at, reply, err)
	}
	err := attempt()
	if errors.Is(err, errClockMissed) {
		err = attempt()
	}
	return err
}

// takeReply sets the results of a call's lanes from its reply or its error, and returns the lanes'
// error. at is what the call was encoded with.
func (s *sender) takeReply(b *batch, e *encoder, at clocks, reply []byte, err error) error {
	k := s.store.lanes[e.lanes.first()].keeper
	var now int64
	if err == nil {
		now, err = decode(reply, b, e, k)
	}
	if err == nil || errors.Is(err, errClockMissed) {
		s.store.skew.Store(now - at.local)
	} else if why, ok := errors.AsType[refusal](err); ok {
		k.refused(why, e.epoch)
	} else if redisconn.ErrorCode(err) == "READONLY" {
		s.store.connection.redial()
	}
	s.setResults(b, e.lanes, now, err)
	return err
}

func (s *sender) setResults(b *batch, lanes laneSet, now int64, err error) {
	if err != nil && wasNotApplied(err) {
		err = store.NotApplied(err)
	}
	for lane := range lanes.all {
		b.results[lane] = laneResult{err, now}
	}
}

// encoder returns the encoder with that index, which may be at most one beyond the last.
func (s *sender) encoder(index int) *encoder {
	if index == len(s.encoders) {
		s.encoders = append(s.encoders, newEncoder(s.store.namespace))
	}
	return s.encoders[index]
}
