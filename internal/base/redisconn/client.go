package redisconn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/rueidis"
)

const (
	// StuckAfter is when a silent connection is given up and dialled anew.
	StuckAfter = 3 * time.Second
	// RefreshEvery is how often Sentinel or a Cluster is asked who is primary.
	RefreshEvery = time.Second
)

// Tune sets what all of Weir's clients have in common.
func Tune(option rueidis.ClientOption) rueidis.ClientOption {
	option.DisableCache = true
	// A command whose outcome is unknown must never be sent again, nor a lost subscription go unseen.
	option.DisableRetry = true
	option.AlwaysPipelining = true
	option.PipelineMultiplex = -1 // one connection to each server
	option.ConnWriteTimeout = StuckAfter
	option.Dialer.Timeout, option.Sentinel.Dialer.Timeout = StuckAfter, StuckAfter
	// Without this no ping watches a Sentinel's connection, and a silent one would be asked for ever.
	option.Sentinel.Dialer.KeepAlive = time.Second
	option.ClientSetInfo = rueidis.DisableClientSetInfo
	option.Sentinel.TopologyRefreshInterval = RefreshEvery
	option.ClusterOption = rueidis.ClusterOption{ShardsRefreshInterval: RefreshEvery, MaxMovedRedirections: 8}
	return option
}

var (
	errHiddenSlots = errors.New(
		"that Redis is part of a Cluster, but will not list its slots; the account must be able to run CLUSTER SLOTS and CLUSTER SHARDS",
	)
	errNotCluster = errors.New(
		"several hosts must be a Cluster that answers CLUSTER SLOTS and CLUSTER SHARDS; for a sharded Redis behind one endpoint, give one host",
	)
)

// Dial connects to what the option names. A Cluster of one host that lists no slots is taken for a
// proxy in front of shards, as Redis Enterprise has: the client sends it every command, and the
// caller still keeps each command's keys to one hash tag.
func Dial(option rueidis.ClientOption) (rueidis.Client, error) {
	client, err := connect(option)
	if option.ForceSingleClient || option.Sentinel.MasterSet != "" {
		return client, err
	}
	switch {
	case err == nil && client.Mode() == rueidis.ClientModeCluster:
		return client, nil
	case err != nil && !mayRefuseSlots(err):
		return nil, err
	case err != nil && len(option.InitAddress) > 1:
		return nil, fmt.Errorf("%w: %w", err, errNotCluster)
	case err != nil:
		// rueidis falls back to one server by itself only if the refusal has certain words.
		option.ForceSingleClient = true
		client, err = connect(option)
		if err != nil {
			return nil, err
		}
	}
	if err := checkNotAShard(client); err != nil {
		client.Close()
		return nil, err
	}
	return client, nil
}

// mayRefuseSlots is true for a lasting refusal by the server of anything but the password. Each
// proxy has its own words for a command that it does not have.
func mayRefuseSlots(err error) bool {
	code := CodeOf(err)
	return code != "" && code != "WRONGPASS" && code != "NOAUTH" && Misconfiguration(err) != nil
}

// connect gives no client along with an error, which rueidis may.
func connect(option rueidis.ClientOption) (rueidis.Client, error) {
	option.InitAddress = slices.Clone(option.InitAddress)
	client, err := rueidis.NewClient(option)
	if err == nil {
		return client, nil
	}
	if client != nil {
		client.Close()
	}
	return nil, err
}

// checkNotAShard refuses a member of a real Cluster, which would serve only its own part of the keys.
func checkNotAShard(client rueidis.Client) error {
	ctx, cancel := context.WithTimeout(context.Background(), StuckAfter)
	defer cancel()
	reply := client.Do(ctx, client.B().Hello().Build())
	if err := reply.NonRedisError(); err != nil {
		return err
	}
	greeting, _ := reply.AsMap() // a proxy may not know HELLO, but every member of a Cluster does
	mode := greeting["mode"]
	if text, _ := mode.ToString(); text == "cluster" {
		return errHiddenSlots
	}
	return nil
}
