package redis

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/rueidis"
	"github.com/tinylib/msgp/msgp"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

//go:embed lua
var luaFiles embed.FS

// Each script is made of these files of lua/, in an order in which a file comes after the files
// whose functions it calls. A script is assembled when it is first used.
var (
	stepsScript   = newScript("prelude kinds/* hashes epoch budgets guard steps")
	beatScript    = newScript("prelude epoch beat")
	scanScript    = newScript("prelude epoch scan")
	restoreScript = newScript("prelude kinds/* hashes epoch budgets restore")
	trimScript    = newScript("trim_prelude kinds/* trim")
)

// goConstants returns the numbers that Go and Lua must agree on, by their names in Lua.
func goConstants() map[string]int64 {
	constants := map[string]int64{
		"NEVER":           algorithm.Never,
		"MAX_AMOUNT":      algorithm.MaxAmount,
		"MAX_USED":        algorithm.MaxUsed,
		"MAX_LOG_ENTRIES": algorithm.MaxLogEntries,
		"SATURATED":       algorithm.Saturated,
		"REFUND_WRAP":     algorithm.RefundWrap,

		"MODE_ENFORCE": int64(store.Enforce),
		"MODE_PARTIAL": int64(store.Partial),
		"MODE_PEEK":    int64(store.Peek),
		"MODE_FORCE":   int64(store.Force),
		"MODE_REFUND":  int64(store.Refund),
		"MODE_RESET":   int64(store.Reset),

		"ACTION_OPEN":   int64(store.Open),
		"ACTION_FINISH": int64(store.Finish),
		"ACTION_RENEW":  int64(store.Renew),
		"ACTION_TRY":    int64(store.Try),
		"ACTION_UNDO":   int64(store.Undo),

		"TICKET_OPEN":     int64(store.TicketOpen),
		"TICKET_FINISHED": int64(store.TicketFinished),
		"TICKET_GONE":     int64(store.TicketGone),

		"CHARGE_SIZE":     chargeSize,
		"TICKET_SIZE":     ticketSize,
		"GUARD_ITEM_SIZE": guardItemSize,
		"RUN_MARK":        runMark,
		"NUMBER_SIZE":     numberSize,
		"RECEIPT_SIZE":    receiptSize,
		"UNSTAMPED":       unstamped,

		"VERDICT_SKIPPED": verdictSkipped,
		"VERDICT_CHARGED": verdictCharged,
		"RUN_SPLIT":       runSplit,
		"NOT_CURRENT":     int64(notCurrent),
		"HASH_MISSING":    int64(hashMissing),
		"EPOCH_ENDED":     epochEnded,
		"NO_LOSS":         noLoss,
	}
	for _, kind := range append(algorithm.Kinds(), algorithm.TicketRecord) {
		constants[luaKindName(kind)] = int64(kind)
	}
	return constants
}

// luaKindName returns the name of a kind's constant in Lua, such as KIND_TOKEN_BUCKET.
func luaKindName(kind algorithm.Kind) string { return "KIND_" + strings.ToUpper(kind.String()) }

var (
	// luaDeclaration matches a line that declares a constant. The syntax is that of Lua 5.4. Redis
	// runs Lua 5.1, which never sees these lines.
	luaDeclaration = regexp.MustCompile(`(?m)^local ([A-Z][A-Z0-9_]+) <const> = (.+)$`)
	// luaToken matches a comment, a string, or a name in capitals.
	luaToken = regexp.MustCompile(`--.*|'[^'\n]*'|"[^"\n]*"|\b[A-Z][A-Z0-9_]+\b`)
)

// luaConstants returns the Lua source of every constant's value, by name: the constants of
// goConstants, and those that any Lua file declares. It panics if a name is defined twice.
var luaConstants = sync.OnceValue(func() map[string]string {
	constants := map[string]string{}
	for name, value := range goConstants() {
		constants[name] = strconv.FormatInt(value, 10)
	}
	for _, match := range luaDeclaration.FindAllStringSubmatch(readLua("* kinds/*"), -1) {
		name, value := match[1], match[2]
		if _, ok := constants[name]; ok {
			panic("the Lua constant " + name + " is defined twice")
		}
		constants[name] = value
	}
	return constants
})

// newScript returns a function that assembles a script once, and then returns the same script.
func newScript(patterns string) func() *rueidis.Lua {
	return sync.OnceValue(func() *rueidis.Lua { return rueidis.NewLuaScript(assemble(patterns)) })
}

// assemble joins the Lua files that match the patterns into source that Redis can run.
func assemble(patterns string) string {
	return inlineConstants(luaDeclaration.ReplaceAllString(readLua(patterns), ""))
}

// readLua joins the files of lua/ that match the patterns, which are separated by spaces and have
// no extension. It panics if a pattern matches no file.
func readLua(patterns string) string {
	var source strings.Builder
	for pattern := range strings.FieldsSeq(patterns) {
		names, _ := fs.Glob(luaFiles, "lua/"+pattern+".lua") // a malformed pattern matches nothing
		if len(names) == 0 {
			panic("no Lua file matches " + pattern)
		}
		for _, name := range names {
			text, err := luaFiles.ReadFile(name)
			if err != nil {
				panic(err)
			}
			source.Write(text)
		}
	}
	return source.String()
}

// inlineConstants replaces each constant by its value and removes the comments. Lua's compiler
// folds the values, whereas a variable would cost an upvalue or a table look-up at each use. It
// panics on a name in capitals that is not defined.
func inlineConstants(source string) string {
	return luaToken.ReplaceAllStringFunc(source, func(token string) string {
		switch {
		case strings.HasPrefix(token, "--"):
			return ""
		case token[0] == '\'' || token[0] == '"' || token == "KEYS" || token == "ARGV":
			return token
		}
		value, ok := luaConstants()[token]
		if !ok {
			panic(fmt.Sprintf("the Lua constant %s is not defined", token))
		}
		return "(" + inlineConstants(value) + ")"
	})
}

// maintenanceCall is a call of the heartbeat, scan or restore script. Its argument has the layout
// that request.go describes, with no steps, and with named arguments as its last value.
type maintenanceCall struct {
	script *rueidis.Lua
	keys   []string
	rules  []terms
	// fields are the fields of the first key, which the script decodes by the first rule.
	fields    []field
	arguments map[string]any
}

// run makes the call, bypassing the lanes' queues, and blocks until Redis replies or ctx ends.
func (s *Store) run(ctx context.Context, c maintenanceCall) (rueidis.RedisMessage, error) {
	client, err := s.connection.client()
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	out := msgp.AppendInt64(nil, s.testClock())
	out = msgp.AppendInt64(out, s.slack.Microseconds())
	out = msgp.AppendArrayHeader(out, uint32(len(c.rules)))
	for _, t := range c.rules {
		out = appendTerms(out, t, 0)
	}
	out = msgp.AppendArrayHeader(out, 1) // one group
	out = appendGroup(out, 1, c.fields)
	out = msgp.AppendArrayHeader(out, 0) // no steps
	out, err = msgp.AppendMapStrIntf(out, c.arguments)
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	return c.script.Exec(ctx, client, c.keys, []string{string(out)}).ToMessage()
}
