package redis

import (
	"context"
	"crypto/sha1"
	"embed"
	"encoding/hex"
	"fmt"
	"io/fs"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

//go:embed lua
var luaFiles embed.FS

// Each script is a file of lua/scripts/, and is assembled when it is first used.
var (
	mainScript     = newScript("main")
	beatScript     = newScript("beat")
	scanScript     = newScript("scan")
	restoreScript  = newScript("restore")
	trimScript     = newScript("trim")
	localityScript = newScript("locality")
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

		"PLAIN_BOUND":    plainBound,
		"LEVEL_DEFERRED": levelDeferred,

		"VERDICT_SKIPPED": verdictSkipped,
		"VERDICT_CHARGED": verdictCharged,
		"CLOCK_MISSED":    clockMissed,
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
	// luaInclude matches a line that stands for the text of other files.
	luaInclude = regexp.MustCompile(`(?m)^ *include '(.+)'$`)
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
	for _, match := range luaDeclaration.FindAllStringSubmatch(readLua("* */*"), -1) {
		name, value := match[1], match[2]
		if _, ok := constants[name]; ok {
			panic("the Lua constant " + name + " is defined twice")
		}
		constants[name] = value
	}
	return constants
})

// script is a script's source, with the digest by which Redis knows it once it has run it.
type script struct{ source, digest string }

// newScript returns a function that assembles a script once, and then returns the same script.
func newScript(name string) func() *script {
	return sync.OnceValue(func() *script {
		source := assemble(readLua("scripts/" + name))
		digest := sha1.Sum([]byte(source))
		return &script{source, hex.EncodeToString(digest[:])}
	})
}

// command returns a call of the script by its digest.
func (s *script) command(client rueidis.Client, keys, arguments []string) rueidis.Completed {
	return client.B().Evalsha().Sha1(s.digest).Numkeys(int64(len(keys))).Key(keys...).Arg(arguments...).Build()
}

// run calls the script, and sends its source if the server does not know it. It blocks until Redis
// replies or ctx ends.
func (s *script) run(ctx context.Context, client rueidis.Client, keys, arguments []string) rueidis.RedisResult {
	result := client.Do(ctx, s.command(client, keys, arguments))
	if redisconn.ErrorCode(result.Error()) != "NOSCRIPT" {
		return result
	}
	call := client.B().Eval().Script(s.source).Numkeys(int64(len(keys)))
	return client.Do(ctx, call.Key(keys...).Arg(arguments...).Build())
}

// assemble turns Lua with includes and constants into source that Redis can run.
func assemble(source string) string {
	for luaInclude.MatchString(source) {
		source = luaInclude.ReplaceAllStringFunc(source, func(line string) string {
			return readLua(luaInclude.FindStringSubmatch(line)[1])
		})
	}
	return inlineConstants(luaDeclaration.ReplaceAllString(source, ""))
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
