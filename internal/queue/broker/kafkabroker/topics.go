package kafkabroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/weirhq/weir/internal/queue/broker"
)

// prepareTopic creates the topic if it is missing. Otherwise it corrects the settings that could
// make Kafka drop records that are still needed. A retention of zero means forever.
func (b *Broker) prepareTopic(
	ctx context.Context,
	admin *kadm.Client,
	topic string,
	partitions int,
	retention time.Duration,
) error {
	needed := map[string]*string{
		"cleanup.policy":  new("delete"),
		"retention.bytes": new("-1"),
		"retention.ms":    new(strconv.FormatInt(cmp.Or(retention.Milliseconds(), -1), 10)),
	}
	described, err := admin.DescribeTopicConfigs(ctx, topic)
	if err != nil {
		return err
	}
	has, err := described.On(topic, nil)
	err = cmp.Or(err, has.Err)
	if errors.Is(err, kerr.UnknownTopicOrPartition) {
		return b.createTopic(ctx, admin, topic, partitions, needed)
	}
	if err != nil {
		return err
	}
	var changes []kadm.AlterConfig
	for name, value := range needed {
		matches := func(c kadm.Config) bool { return c.Key == name && c.MaybeValue() == *value }
		if !slices.ContainsFunc(has.Configs, matches) {
			changes = append(changes, kadm.AlterConfig{Name: name, Value: value})
		}
	}
	if changes == nil {
		return nil
	}
	altered, err := admin.AlterTopicConfigs(ctx, changes, topic)
	if err != nil {
		return err
	}
	result, err := altered.On(topic, nil)
	return cmp.Or(err, result.Err)
}

// createTopic creates a topic with the given settings, and adds those that make its writes durable.
func (b *Broker) createTopic(
	ctx context.Context,
	admin *kadm.Client,
	topic string,
	partitions int,
	settings map[string]*string,
) error {
	brokers, err := admin.ListBrokers(ctx)
	if err != nil {
		return err
	}
	// The hosts in the URL count too, because Kafka lists only the brokers that are up, and a topic
	// keeps its replication factor forever.
	replicas := cmp.Or(b.replicas, min(max(len(brokers), b.hosts), 3))
	settings["min.insync.replicas"] = new(strconv.Itoa((replicas + 1) / 2))
	settings["unclean.leader.election.enable"] = new("false")
	// By default Kafka acknowledges a write that it has not synced.
	settings["flush.messages"] = new("1")
	// Kafka deletes only whole segments, and by default starts a new segment only once a week.
	settings["segment.ms"] = new(strconv.FormatInt(time.Hour.Milliseconds(), 10))
	_, err = admin.CreateTopic(ctx, int32(partitions), int16(replicas), settings, topic)
	if err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		return fmt.Errorf("create it with replicas=%d: %w", replicas, err)
	}
	return nil
}

// List returns the stored queues whose names begin with start, as broker.Broker describes.
func (b *Broker) List(ctx context.Context, start string) (map[string]broker.Retentions, error) {
	// A new client is used because an old one may have outdated metadata on which topics exist.
	client, err := b.newClient()
	if err != nil {
		return nil, err
	}
	defer client.Close()
	admin := kadm.NewClient(client)
	details, err := admin.ListTopics(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the topics: %w", err)
	}
	topics := map[string]bool{}
	for topic := range details {
		topics[topic] = true
	}
	queues := map[string]broker.Retentions{}
	for _, name := range b.catalog.Queues(b.namespace, start, topics) {
		var retentions broker.Retentions
		for table := range broker.Tables {
			retentions[table], err = retentionOf(ctx, admin, broker.Prefix(b.namespace, name)+"-"+table.String())
			if err != nil {
				return nil, fmt.Errorf("read the settings of %s: %w", name, err)
			}
		}
		queues[name] = retentions
	}
	return queues, nil
}

// retentionOf returns a topic's retention, or zero if the topic keeps its records forever.
func retentionOf(ctx context.Context, admin *kadm.Client, topic string) (time.Duration, error) {
	described, err := admin.DescribeTopicConfigs(ctx, topic)
	if err != nil {
		return 0, err
	}
	has, err := described.On(topic, nil)
	if err := cmp.Or(err, has.Err); err != nil {
		return 0, err
	}
	for _, config := range has.Configs {
		if config.Key == "retention.ms" {
			milliseconds, err := strconv.ParseInt(config.MaybeValue(), 10, 64)
			return time.Duration(max(milliseconds, 0)) * time.Millisecond, err
		}
	}
	return 0, fmt.Errorf("the topic %s has no retention.ms", topic)
}
