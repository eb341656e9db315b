package redis

import (
	"context"
	"encoding/hex"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

const (
	// logSample is how many of a server's keys one sample looks at.
	logSample = 4096
	// logSize is about how many bytes a sliding log with one entry takes.
	logSize = 250
)

// logSurvey is a random sample of the keys on one server.
type logSurvey struct {
	// keys is how many keys the server has, and sampled is how many of them were looked at.
	keys, sampled int64
	// names lists the sampled keys that are in the store's namespace.
	names []string
}

// trimLogs does for sliding logs what trimHashes does for other counters. Each log is a key of its
// own, so the number of logs is estimated from a sample, and is bounded on each server separately.
func (t *trimmer) trimLogs(ctx context.Context, deadline time.Time) error {
	hasProgressed := false
	stuck := ""
	for idle := 0; idle < spotChecks; {
		deleted, table, err := t.cutLogsOnce(ctx, rand.IntN(shardCount))
		if err != nil {
			return err
		}
		hasProgressed = hasProgressed || deleted > 0
		if deleted == 0 {
			idle++
		}
		if table != "" {
			stuck = table
		}
		if time.Now().After(deadline) {
			break
		}
	}
	if stuck != "" && !hasProgressed {
		t.result.Stuck = stuck
	}
	return nil
}

// cutLogsOnce deletes logs from one sample of the server that has the tag, and returns how many. It
// also returns the name of a table that had too many logs there, if any had.
func (t *trimmer) cutLogsOnce(ctx context.Context, tag int) (deleted int64, table string, err error) {
	records := t.logs[0].records()
	server, err := t.survey(ctx, []trimmedLimit{records}, tag)
	if err != nil || !server.isShort() && server.maxmemory > 0 {
		return 0, "", err
	}
	fewest := t.maxKeys
	if server.isShort() {
		fewest = 0
	}
	found, err := t.sampleKeys(ctx, t.hashName(&records, tag), fewest)
	if err != nil {
		return 0, "", err
	}
	for limit, byTag := range t.groupLogs(found.names) {
		var sampled int64
		for _, names := range byTag {
			sampled += int64(len(names))
		}
		excess := t.excessLogs(&server, sampled*found.keys/found.sampled)
		if excess == 0 {
			continue
		}
		table = limit.table
		for tag, names := range byTag {
			most := (excess*int64(len(names)) + sampled - 1) / sampled
			gone, err := t.dropLogs(ctx, limit, tag, names, most)
			if err != nil {
				return deleted, table, err
			}
			deleted += gone
		}
	}
	return deleted, table, nil
}

// excessLogs returns how many of a limit's logs on a server should be deleted before the next
// survey.
func (t *trimmer) excessLogs(server *tagSurvey, logs int64) int64 {
	switch {
	case server.isShort() && float64(logs*logSize) >= leastShareOfMemory*float64(server.used):
		return logs/trimmedPart + 1
	case server.maxmemory == 0 && logs > t.maxKeys:
		return logs - t.maxKeys + t.maxKeys/trimmedPart
	}
	return 0
}

// records returns the hash in which a budget keeps the totals of the limit's logs.
func (l trimmedLimit) records() trimmedLimit {
	l.kind = algorithm.LogRecord
	return l
}

// groupLogs groups the names of sliding logs by limit and tag, and ignores all other keys.
func (t *trimmer) groupLogs(names []string) map[*trimmedLimit]map[int][]string {
	if len(names) == 0 {
		return nil
	}
	type place struct {
		limit *trimmedLimit
		tag   int
	}
	places := map[string]place{}
	for i := range t.logs {
		for tag := range shardCount {
			places[t.hashName(&t.logs[i], tag)] = place{&t.logs[i], tag}
		}
	}
	groups := map[*trimmedLimit]map[int][]string{}
	for _, name := range names {
		at, ok := places[name[:strings.LastIndexByte(name, ':')+1]]
		if !ok {
			continue
		}
		if groups[at.limit] == nil {
			groups[at.limit] = map[int][]string{}
		}
		groups[at.limit][at.tag] = append(groups[at.limit][at.tag], name)
	}
	return groups
}

// sampleKeys samples the keys of the server that has the given key. The sample is empty unless that
// server has more than fewest keys, and the account may run SCAN and DBSIZE.
func (t *trimmer) sampleKeys(ctx context.Context, key string, fewest int64) (logSurvey, error) {
	cursor := rand.Int64N(1 << 48)
	arguments := append(callArguments("sample", fewest, cursor, logSample), t.store.namespace+":")
	result, err := t.exec(ctx, []string{key}, arguments)
	if err != nil {
		return logSurvey{}, err
	}
	reply, err := result.AsStrSlice()
	if err != nil || len(reply) <= 2 {
		return logSurvey{}, err
	}
	found := logSurvey{names: reply[2:]}
	found.keys, err = strconv.ParseInt(reply[0], 10, 64)
	if err != nil {
		return logSurvey{}, err
	}
	found.sampled, err = strconv.ParseInt(reply[1], 10, 64)
	return found, err
}

// dropLogs deletes the least used of the named logs, which have one tag, and returns how many. It
// deletes no more than most.
func (t *trimmer) dropLogs(
	ctx context.Context,
	limit *trimmedLimit,
	tag int,
	names []string,
	most int64,
) (int64, error) {
	keys := []string{t.hashName(new(limit.records()), tag)}
	arguments := callArguments("drop", most, limit.spent)
	for _, name := range names {
		field, err := hex.DecodeString(name[strings.LastIndexByte(name, ':')+1:])
		if err == nil {
			keys = append(keys, name)
			arguments = append(arguments, string(field))
		}
	}
	reply, err := t.call(ctx, keys, 2, arguments)
	if err != nil {
		return 0, err
	}
	dropped, largest := reply[0], reply[1]
	t.count(limit, dropped, largest)
	return dropped, nil
}
