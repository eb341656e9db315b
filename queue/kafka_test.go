package queue_test

import (
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

func TestNewKafkaTopicsFlushEveryWrite(t *testing.T) {
	t.Parallel()
	_, host := startKafka(t, kfake.NumBrokers(1))
	newRig(t, func(t *testing.T) queue.Engine { return must[queue.Engine](t)(connect(t, "kafka://"+host, "test")) }, queue.Options{})
	client := must[*kgo.Client](t)(kgo.NewClient(kgo.SeedBrokers(host)))
	defer client.Close()
	admin := kadm.NewClient(client)
	topics := must[kadm.TopicDetails](t)(admin.ListTopics(t.Context()))
	flushed := 0
	for _, topic := range must[kadm.ResourceConfigs](t)(admin.DescribeTopicConfigs(t.Context(), topics.Names()...)) {
		if slices.ContainsFunc(topic.Configs, func(c kadm.Config) bool { return c.Key == "flush.messages" && c.MaybeValue() == "1" }) {
			flushed++
		}
	}
	testenv.EqualText(t, "topics that flush", flushed, 5)
}
