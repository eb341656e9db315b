package redis

import (
	"context"
	"embed"
	"strings"

	"github.com/redis/rueidis"
	"github.com/tinylib/msgp/msgp"
)

//go:embed lua/*.lua
var luaFiles embed.FS

// Each script is these files, in an order in which each comes after those that it uses.
const (
	stepsFiles   = "prelude buckets windows sliding_log permits notes tickets hashes epoch budgets guard steps"
	beatFiles    = "prelude epoch beat"
	scanFiles    = "prelude epoch scan"
	restoreFiles = "prelude windows sliding_log hashes epoch budgets restore"
)

func newScript(files string) *rueidis.Lua {
	var source strings.Builder
	for name := range strings.FieldsSeq(files) {
		text, err := luaFiles.ReadFile("lua/" + name + ".lua")
		if err != nil {
			panic(err)
		}
		source.Write(text)
	}
	return rueidis.NewLuaScript(source.String())
}

// chore is a call of a script other than the main one. Its argument has the same layout, with
// no steps, and with named arguments in place of the guard.
type chore struct {
	script *rueidis.Lua
	keys   []string
	rules  []terms
	// fields are those of the first key, which the first rule reads.
	fields    []field
	arguments map[string]any
}

func (s *Store) run(ctx context.Context, c chore) (rueidis.RedisMessage, error) {
	client, err := s.link.client()
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	out := msgp.AppendInt64(msgp.AppendInt64(nil, s.testClock()), s.slack.Microseconds())
	out = msgp.AppendArrayHeader(out, uint32(len(c.rules)))
	for _, t := range c.rules {
		out = appendTerms(out, t, 0)
	}
	out = appendGroup(msgp.AppendArrayHeader(out, 1), 1, c.fields)
	out, err = msgp.AppendMapStrIntf(msgp.AppendArrayHeader(out, 0), c.arguments)
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	return c.script.Exec(ctx, client, c.keys, []string{string(out)}).ToMessage()
}
