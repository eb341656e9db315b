package redisconn

import (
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
	option.ClientSetInfo = rueidis.DisableClientSetInfo
	option.Sentinel.TopologyRefreshInterval = RefreshEvery
	option.ClusterOption = rueidis.ClusterOption{ShardsRefreshInterval: RefreshEvery, MaxMovedRedirections: 8}
	return option
}
