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
	// A server is short of memory above this share of its maxmemory. With none set, it is above
	// this share of the machine's memory, which leaves it room to fork.
	fullOfMaxmemory = 0.85
	fullOfMachine   = 0.5
	// keysWithoutMaxmemory times --max-keys bound each limit on a server that states no
	// maxmemory, since the machine's memory says nothing of a container's.
	keysWithoutMaxmemory = 10
	// A limit gives way to a shortage only if it takes this share of the memory in use, at
	// counterSize bytes each. Otherwise the memory is someone else's, and trimming cannot help.
	leastShareOfMemory = 0.1
	counterSize        = 80

	// trimmedPart of a hash goes before the memory is looked at again.
	trimmedPart = 16
	// spotChecks is how many tags a Trim looks at while nothing is wrong, and spotLimits how many
	// of the limits, so that a large policy does not hold Redis up.
	spotChecks, spotLimits = 2, 100
	// trimTime is when a Trim leaves the rest to the next.
	trimTime = 400 * time.Millisecond
)

// Trim implements store.Trimmer. It deletes the least used counters of the limits that hold the
// most, and takes two short script calls unless something must give way. It also works while the
// store is down because Redis is full.
//
// A table may be listed once for each of its overrides' rules. A counter that would be spent
// under any of them stays. Trim leaves permits alone, and deletes no hash.
func (s *Store) Trim(ctx context.Context, tables []store.Counted, maxKeys int) (store.Trimmed, error) {
	t := &trimmer{store: s, mostKeys: keysWithoutMaxmemory * int64(maxKeys)}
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

// trimmedLimit is the hashes of one table, one for each tag, or its sliding logs.
type trimmedLimit struct {
	location
	// spent is the least amount in use with which one of its counters may deny.
	spent int64
}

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

// tagSurvey is what one tag holds, and the memory of the server that has it.
type tagSurvey struct {
	used, maxmemory, machine int64
	// sizes has the number of fields in each limit's hash.
	sizes []int64
}

func (t *tagSurvey) isShort() bool {
	if t.maxmemory > 0 {
		return float64(t.used) > fullOfMaxmemory*float64(t.maxmemory)
	}
	return t.machine > 0 && float64(t.used) > fullOfMachine*float64(t.machine)
}

// cut is a hash that must shrink to keep fields.
type cut struct {
	limit, tag int
	keep       int64
}

// trimmer is one run of Trim.
type trimmer struct {
	store *Store
	// limits keep their counters in hashes, and logs in a list each.
	limits, logs []trimmedLimit
	mostKeys     int64
	result       store.Trimmed
}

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

// spotCheck reports whether all tags are worth a look. Keys spread evenly over the tags.
func (t *trimmer) spotCheck(ctx context.Context) (bool, error) {
	for range spotChecks {
		first := rand.IntN((len(t.limits)+spotLimits-1)/spotLimits) * spotLimits
		some := t.limits[first:min(first+spotLimits, len(t.limits))]
		tag, err := t.survey(ctx, some, rand.IntN(shardCount))
		if err != nil {
			return false, err
		}
		if tag.isShort() || tag.maxmemory == 0 && slices.Max(tag.sizes) > t.mostKeys/shardCount {
			return true, nil
		}
	}
	return false, nil
}

func (t *trimmer) cutsForCount(tags []tagSurvey) (cuts []cut) {
	keep := (t.mostKeys - t.mostKeys/trimmedPart) / shardCount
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
		if total > t.mostKeys {
			cuts = append(cuts, larger...)
		}
	}
	return cuts
}

// cutsForMemory levels the largest hashes on the servers that are short.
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

// makeCuts takes the hashes in turn, so that each has shrunk a little when the time is up.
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

// hashName is the name of the limit's hash, or what the names of its logs begin with.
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

// cutOnce deletes from one sample of a hash, and returns how many fields went and how many are left.
func (t *trimmer) cutOnce(ctx context.Context, c cut) (deleted, left int64, err error) {
	limit := &t.limits[c.limit]
	var now int64
	if t.store.clock != nil {
		now = t.store.clock()
	}
	reply, err := t.call(
		ctx,
		[]string{t.hashName(limit, c.tag)},
		4,
		callArguments("cut", c.keep, int64(limit.kind), limit.period, limit.spent, now),
	)
	if err != nil {
		return 0, 0, err
	}
	t.count(limit, reply[2], reply[3])
	return reply[0], reply[1] - reply[0], nil
}

// count notes counters whose usage was forgiven, and the largest amount among them.
func (t *trimmer) count(limit *trimmedLimit, dropped, largest int64) {
	t.result.Dropped += dropped
	t.result.LargestShare = max(t.result.LargestShare, float64(largest)/float64(limit.spent))
}

func callArguments(name string, numbers ...int64) []string {
	arguments := []string{name}
	for _, n := range numbers {
		arguments = append(arguments, strconv.FormatInt(n, 10))
	}
	return arguments
}

func (t *trimmer) exec(ctx context.Context, keys, arguments []string) (rueidis.RedisResult, error) {
	client, err := t.store.link.client()
	if err != nil {
		return rueidis.RedisResult{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, max(t.store.timeout, time.Second))
	defer cancel()
	result := trimScript().Exec(ctx, client, keys, arguments)
	return result, result.Error()
}

// call is exec for a reply of that many numbers.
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
