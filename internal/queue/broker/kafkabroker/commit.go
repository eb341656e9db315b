package kafkabroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/weirhq/weir/internal/base/sleep"
)

const (
	commitEvery   = 200 * time.Millisecond
	commitTimeout = 3 * time.Second
	trimEvery     = 10 * time.Second
)

func (r *receiver) keepCommitting(ctx context.Context) {
	for trimmed := time.Now(); sleep.For(ctx, commitEvery) == nil; {
		r.commit(ctx, r.client)
		if time.Since(trimmed) >= trimEvery {
			r.trim(ctx)
			trimmed = time.Now()
		}
	}
}

func (r *receiver) commit(ctx context.Context, client *kgo.Client) {
	r.commitOrder.Lock()
	defer r.commitOrder.Unlock()
	made := map[int32]progress{}
	offsets := map[int32]kgo.EpochOffset{}
	r.mu.Lock()
	for number, p := range r.owned {
		if now := p.progress(); p.next > 0 && now != p.committed {
			made[number], offsets[number] = now, kgo.EpochOffset{Epoch: p.epoch, Offset: now.floor}
		}
	}
	r.mu.Unlock()
	if len(made) == 0 || r.isStale() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	ctx = kgo.PreCommitFnContext(ctx, func(request *kmsg.OffsetCommitRequest) error {
		// The client leaves out a topic that has been made anew.
		for _, topic := range request.Topics {
			for i := range topic.Partitions {
				p := &topic.Partitions[i]
				p.Metadata = new(made[p.Partition].metadata)
			}
		}
		return nil
	})
	// One that fails is made again. If Kafka is away, the queue's other calls say so.
	client.CommitOffsetsSync(
		ctx,
		map[string]map[int32]kgo.EpochOffset{r.line(): offsets},
		func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, err error) {
			if err != nil || len(response.Topics) == 0 {
				return
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			for _, result := range response.Topics[0].Partitions {
				if p := r.owned[result.Partition]; p != nil && result.ErrorCode == 0 {
					p.committed = made[result.Partition]
				} else if err := kerr.ErrorForCode(result.ErrorCode); errors.Is(err, kerr.GroupAuthorizationFailed) {
					r.failed = fmt.Errorf("commit: %w", err)
				}
			}
		},
	)
}

// trim deletes what is settled. That also keeps the place if the group's offsets expire.
func (r *receiver) trim(ctx context.Context) {
	var floors kadm.Offsets
	r.mu.Lock()
	for number, p := range r.owned {
		if p.committed.floor > p.trimmed {
			floors.AddOffset(r.line(), number, p.committed.floor, -1)
		}
	}
	r.mu.Unlock()
	if floors == nil {
		return
	}
	within, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	results, err := kadm.NewClient(r.client).DeleteRecords(within, floors)
	r.mu.Lock()
	defer r.mu.Unlock()
	err = cmp.Or(err, results.Error())
	if err != nil && ctx.Err() == nil {
		r.failed = fmt.Errorf("delete what is settled from %s: %w", r.line(), err)
	}
	for number, floor := range floors[r.line()] {
		if p := r.owned[number]; p != nil && err == nil {
			p.trimmed = floor.At
		}
	}
}
