// Package weir decides whether a request may proceed, under a policy of rate and concurrency
// limits.
//
// # Creating a limiter
//
// [New] returns a [Limiter] that decides in this process. Its counters are in memory, or in a Redis
// that other processes share. Its policy comes from [OneLimit], [ParsePolicy] or [LoadPolicy], or
// from a control plane (see [Control]). [Connect] returns a Limiter that sends each request to a
// running Weir node instead. Both kinds make the same decisions.
//
// # Deciding a request
//
// Describe the request by its attributes and costs in a [Request]. [Limiter.Allow] decides it at
// once, and [Limiter.Wait] blocks until the limits have room for it. To limit incoming HTTP or gRPC
// requests, or outgoing HTTP calls, use the packages [github.com/weirhq/weir/weirhttp] and
// [github.com/weirhq/weir/weirgrpc].
//
// A denial is a [Decision], not an error. An error means that the request was invalid, that a node
// refused the token, or that the context ended.
//
// # Finishing a request
//
// Some decisions stay open while their request runs. A concurrency limit gives the request a permit,
// which [Decision.Release] frees. A cost that was an estimate is corrected by [Decision.Settle]. A
// limit with count_if needs the response's status, which [Decision.Finish] reports. The store's
// record of such an open decision is called a ticket. A ticket expires after [Decision.Hold], unless
// [Decision.Renew] extends it.
package weir
