// Package weir answers "may this request pass?" against a policy of rate and
// concurrency limits.
//
// [New] decides in this process, with counters in its memory or in a Redis that
// other processes share. [Connect] asks a running Weir node. Both give a
// [Limiter] with the same methods and the same answers.
//
// A denial is a [Decision], not an error. An error means that the request was
// invalid, that a node refused the token, or that the context ended.
package weir
