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

// commitLoop commits the receiver's progress, and now and then deletes acknowledged records, until
// ctx ends.
func (r *receiver) commitLoop(ctx context.Context) {
	for trimmed := time.Now(); sleep.For(ctx, commitEvery) == nil; {
		r.commit(ctx, r.client)
		if time.Since(trimmed) >= trimEvery {
			r.trim(ctx)
			trimmed = time.Now()
		}
	}
}

// commit sends Kafka the progress of each partition that has changed since its last commit, and
// waits for the response.
func (r *receiver) commit(ctx context.Context, client *kgo.Client) {
	r.commitOrder.Lock()
	defer r.commitOrder.Unlock()
	made := map[int32]progress{}
	offsets := map[int32]kgo.EpochOffset{}
	r.mu.Lock()
	for number, p := range r.owned {
		now := p.progress()
		if p.next > 0 && now != p.committed {
			made[number] = now
			offsets[number] = kgo.EpochOffset{Epoch: p.epoch, Offset: now.floor}
		}
	}
	r.mu.Unlock()
	if len(made) == 0 || r.isStale() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, commitTimeout)
	defer cancel()
	ctx = kgo.PreCommitFnContext(ctx, func(request *kmsg.OffsetCommitRequest) error {
		// The request may have no topics, since the client leaves out one that has been recreated.
		for _, topic := range request.Topics {
			for i := range topic.Partitions {
				p := &topic.Partitions[i]
				p.Metadata = new(made[p.Partition].metadata)
			}
		}
		return nil
	})
	onResponse := func(_ *kgo.Client, _ *kmsg.OffsetCommitRequest, response *kmsg.OffsetCommitResponse, err error) {
		// A failed commit is retried at the next commit. If Kafka is down, the queue's other calls
		// report it.
		if err == nil && len(response.Topics) > 0 {
			r.recordCommits(made, response.Topics[0].Partitions)
		}
	}
	client.CommitOffsetsSync(ctx, map[string]map[int32]kgo.EpochOffset{r.jobsTopic(): offsets}, onResponse)
}

// recordCommits notes which partitions' commits Kafka has accepted. If the account may not commit,
// it keeps that error for Receive to return.
func (r *receiver) recordCommits(made map[int32]progress, results []kmsg.OffsetCommitResponseTopicPartition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, result := range results {
		if p := r.owned[result.Partition]; p != nil && result.ErrorCode == 0 {
			p.committed = made[result.Partition]
		} else if err := kerr.ErrorForCode(result.ErrorCode); errors.Is(err, kerr.GroupAuthorizationFailed) {
			r.failed = fmt.Errorf("commit: %w", err)
		}
	}
}

// trim deletes the records below each partition's committed offset. Besides freeing space, this
// keeps them from being delivered again if the group's offsets expire.
func (r *receiver) trim(ctx context.Context) {
	var floors kadm.Offsets
	r.mu.Lock()
	for number, p := range r.owned {
		if p.committed.floor > p.trimmed {
			floors.AddOffset(r.jobsTopic(), number, p.committed.floor, -1)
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
		r.failed = fmt.Errorf("delete what is settled from %s: %w", r.jobsTopic(), err)
	}
	for number, floor := range floors[r.jobsTopic()] {
		if p := r.owned[number]; p != nil && err == nil {
			p.trimmed = floor.At
		}
	}
}
