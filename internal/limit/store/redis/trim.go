package redis

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// fullOfMaxmemory is the share of its maxmemory above which a server is short of memory.
	fullOfMaxmemory = 0.85
	// fullOfMachine is the share of the machine's memory above which a server with no maxmemory is
	// short of memory. It leaves the server room to fork.
	fullOfMachine = 0.5
	// On a server with no maxmemory, a limit may have at most keysWithoutMaxmemory times --max-keys
	// counters. The count must be bounded, since the server may run in a container with less memory
	// than its machine.
	keysWithoutMaxmemory = 10
	// leastShareOfMemory is the share of the used memory that a limit must take in order to be
	// trimmed in a shortage. Below that share, something else is using the memory, and trimming
	// cannot help.
	leastShareOfMemory = 0.1
	// counterSize is about how many bytes a counter in a hash takes.
	counterSize = 80

	// A hash shrinks by 1/trimmedPart before the memory is checked again.
	trimmedPart = 16
	// spotChecks is how many of the 32 hash tags a Trim samples to find out whether anything must
	// be deleted.
	spotChecks = 2
	// spotLimits is how many limits a Trim measures in one sample, so that a large policy does not
	// hold up Redis.
	spotLimits = 100
	// trimTime is how long a Trim works on hashes, and then on logs, before it leaves the rest to
	// the next Trim.
	trimTime = 400 * time.Millisecond
)

// Trim implements store.Trimmer. It deletes the least used counters of the limits that hold the
// most, and takes only a few short script calls unless something must be deleted. It also works
// while the store is down because Redis is full.
//
// A table may be listed once for each of its overrides' rules. A counter that would be spent under
// any of those rules stays. Trim leaves permits alone, and deletes no hash.
func (s *Store) Trim(ctx context.Context, tables []store.Counted, maxKeys int) (store.Trimmed, error) {
	t := &trimmer{store: s, maxKeys: keysWithoutMaxmemory * int64(maxKeys)}
	for _, limit := range trimmable(tables) {
		if limit.kind == algorithm.SlidingLog {
			t.logs = append(t.logs, limit)
		} else {
			t.limits = append(t.limits, limit)
		}
	}
	var err error
	if len(t.limits) > 0 {
		err = t.trimHashes(ctx, time.Now().Add(trimTime))
	}
	if len(t.logs) > 0 && err == nil {
		err = t.trimLogs(ctx, time.Now().Add(trimTime))
	}
	if err != nil {
		return t.result, fmt.Errorf("trim counters in Redis: %w", err)
	}
	if t.result.Dropped > 0 {
		t.result.Stuck = ""
	}
	return t.result, nil
}

// trimmedLimit stands for the Redis keys of one table: a hash for each Cluster hash tag, or its
// sliding logs.
type trimmedLimit struct {
	location
	// spent is the least usage at which one of the table's counters may deny a request.
	spent int64
}

// trimmable returns the limits whose counters may be trimmed, with one element for each table's
// keys.
func trimmable(tables []store.Counted) (limits []trimmedLimit) {
	places := map[location]int{}
	for _, table := range tables {
		rule := table.Rule
		if rule.Closed || !rule.Kind.IsRate() {
			continue
		}
		limit := trimmedLimit{locate(&store.Charge{Table: table.Table, Rule: rule}, 0, field{}), rule.Limit}
		if rule.Kind == algorithm.LeakyBucket {
			limit.spent, _ = rule.Drained(rule.Period)
		}
		limit.spent = max(limit.spent, 1)
		if i, ok := places[limit.location]; ok {
			limits[i].spent = min(limits[i].spent, limit.spent)
		} else {
			places[limit.location] = len(limits)
			limits = append(limits, limit)
		}
	}
	return limits
}

// tagSurvey holds the sizes of the hashes with one Cluster hash tag, and the memory figures of the
// server that stores them.
type tagSurvey struct {
	used, maxmemory, machine int64
	// sizes lists the number of fields in each limit's hash.
	sizes []int64
}

// isShort reports whether the server is short of memory.
func (t *tagSurvey) isShort() bool {
	if t.maxmemory > 0 {
		return float64(t.used) > fullOfMaxmemory*float64(t.maxmemory)
	}
	return t.machine > 0 && float64(t.used) > fullOfMachine*float64(t.machine)
}

// cut names a hash that must shrink until it has only keep fields.
type cut struct {
	limit, tag int
	keep       int64
}

// trimmer is the state of one call of Trim.
type trimmer struct {
	store *Store
	// limits are the limits that keep their counters in hashes, and logs are those that keep each
	// counter in a list.
	limits, logs []trimmedLimit
	maxKeys      int64
	result       store.Trimmed
}

// trimHashes measures the hashes of every tag, and deletes counters from those that must shrink,
// until nothing more must or can be deleted, or the deadline has passed.
func (t *trimmer) trimHashes(ctx context.Context, deadline time.Time) error {
	if needed, err := t.spotCheck(ctx); !needed {
		return err
	}
	for {
		tags := make([]tagSurvey, shardCount)
		for tag := range tags {
			var err error
			tags[tag], err = t.survey(ctx, t.limits, tag)
			if err != nil {
				return err
			}
		}
		cuts := append(t.cutsForCount(tags), t.cutsForMemory(tags)...)
		progressed, err := t.makeCuts(ctx, cuts, deadline)
		if err != nil || !progressed || time.Now().After(deadline) {
			return err
		}
	}
}

// spotCheck measures the hashes of a few random tags, and reports whether any counters may have to
// be deleted. A sample is enough, since keys spread evenly over the tags.
func (t *trimmer) spotCheck(ctx context.Context) (bool, error) {
	for range spotChecks {
		first := rand.IntN((len(t.limits)+spotLimits-1)/spotLimits) * spotLimits
		some := t.limits[first:min(first+spotLimits, len(t.limits))]
		tag, err := t.survey(ctx, some, rand.IntN(shardCount))
		if err != nil {
			return false, err
		}
		if tag.isShort() || tag.maxmemory == 0 && slices.Max(tag.sizes) > t.maxKeys/shardCount {
			return true, nil
		}
	}
	return false, nil
}

// cutsForCount returns the cuts for limits that have too many counters on servers with no
// maxmemory.
func (t *trimmer) cutsForCount(tags []tagSurvey) (cuts []cut) {
	keep := (t.maxKeys - t.maxKeys/trimmedPart) / shardCount
	for limit := range t.limits {
		var total int64
		var larger []cut
		for tag, found := range tags {
			if found.maxmemory > 0 {
				continue
			}
			total += found.sizes[limit]
			if found.sizes[limit] > keep {
				larger = append(larger, cut{limit, tag, keep})
			}
		}
		if total > t.maxKeys {
			cuts = append(cuts, larger...)
		}
	}
	return cuts
}

// cutsForMemory returns the cuts that bring the largest hashes down to a common size, on the
// servers that are short of memory.
func (t *trimmer) cutsForMemory(tags []tagSurvey) (cuts []cut) {
	var largest int64
	for limit := range t.limits {
		var total, used int64
		var hashes []cut
		for tag, found := range tags {
			if found.isShort() {
				total += found.sizes[limit]
				used = max(used, found.used)
				hashes = append(hashes, cut{limit: limit, tag: tag})
			}
		}
		if float64(total*counterSize) < leastShareOfMemory*float64(used) {
			continue
		}
		for _, hash := range hashes {
			largest = max(largest, tags[hash.tag].sizes[limit])
		}
		cuts = append(cuts, hashes...)
	}
	keep := largest - largest/trimmedPart - 1
	for i := range cuts {
		cuts[i].keep = keep
	}
	return slices.DeleteFunc(cuts, func(c cut) bool { return tags[c.tag].sizes[c.limit] <= keep })
}

// makeCuts deletes a few counters from each hash in turn, so that each has shrunk a little when the
// time is up. It reports whether it deleted anything.
func (t *trimmer) makeCuts(ctx context.Context, cuts []cut, deadline time.Time) (progressed bool, err error) {
	rand.Shuffle(len(cuts), func(i, j int) { cuts[i], cuts[j] = cuts[j], cuts[i] })
	stuck := ""
	for len(cuts) > 0 {
		var unfinished []cut
		for _, c := range cuts {
			deleted, left, err := t.cutOnce(ctx, c)
			if err != nil {
				return progressed, err
			}
			progressed = progressed || deleted > 0
			switch {
			case left <= c.keep:
			case deleted > 0:
				unfinished = append(unfinished, c)
			default:
				stuck = t.limits[c.limit].table
			}
			if progressed && time.Now().After(deadline) {
				return true, nil
			}
		}
		cuts = unfinished
	}
	if !progressed {
		t.result.Stuck = stuck
	}
	return progressed, nil
}

// hashName returns the name of the limit's hash with that tag, or the prefix of the names of its
// logs.
func (t *trimmer) hashName(limit *trimmedLimit, tag int) string {
	at := limit.location
	at.shard = uint8(tag)
	return string(at.appendName(nil, t.store.namespace))
}

func (t *trimmer) survey(ctx context.Context, limits []trimmedLimit, tag int) (tagSurvey, error) {
	keys := make([]string, len(limits))
	for i := range keys {
		keys[i] = t.hashName(&limits[i], tag)
	}
	reply, err := t.call(ctx, keys, 3+len(keys), callArguments("survey"))
	if err != nil {
		return tagSurvey{}, err
	}
	return tagSurvey{used: reply[0], maxmemory: reply[1], machine: reply[2], sizes: reply[3:]}, nil
}

// cutOnce deletes from one sample of a hash, and returns how many fields it deleted and how many
// are left.
func (t *trimmer) cutOnce(ctx context.Context, c cut) (deleted, left int64, err error) {
	limit := &t.limits[c.limit]
	arguments := callArguments("cut", c.keep, int64(limit.kind), limit.period, limit.spent, t.store.clocks().test)
	reply, err := t.call(ctx, []string{t.hashName(limit, c.tag)}, 4, arguments)
	if err != nil {
		return 0, 0, err
	}
	deleted, size, live, largest := reply[0], reply[1], reply[2], reply[3]
	t.count(limit, live, largest)
	return deleted, size - deleted, nil
}

// count adds to the result the counters whose usage was forgiven, and the largest amount among
// them.
func (t *trimmer) count(limit *trimmedLimit, dropped, largest int64) {
	t.result.Dropped += dropped
	t.result.LargestShare = max(t.result.LargestShare, float64(largest)/float64(limit.spent))
}

// callArguments returns the ARGV that runs the named function of trim.lua with those numbers.
func callArguments(name string, numbers ...int64) []string {
	arguments := []string{name}
	for _, n := range numbers {
		arguments = append(arguments, strconv.FormatInt(n, 10))
	}
	return arguments
}

// exec runs the trim script with a timeout. It bypasses the lanes, which are down while Redis is
// full.
func (t *trimmer) exec(ctx context.Context, keys, arguments []string) (rueidis.RedisResult, error) {
	client, err := t.store.connection.client()
	if err != nil {
		return rueidis.RedisResult{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, max(t.store.timeout, time.Second))
	defer cancel()
	result := trimScript().run(ctx, client, keys, arguments)
	return result, result.Error()
}

// call is like exec, but expects a reply of replySize numbers and returns them.
func (t *trimmer) call(ctx context.Context, keys []string, replySize int, arguments []string) ([]int64, error) {
	result, err := t.exec(ctx, keys, arguments)
	if err != nil {
		return nil, err
	}
	reply, err := result.AsIntSlice()
	if err == nil && len(reply) != replySize {
		err = fmt.Errorf("the script gave %d numbers, not %d", len(reply), replySize)
	}
	return reply, err
}
