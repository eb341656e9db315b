package redis

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

// TestScriptsAssemble fails if a Lua file uses a constant that is not defined.
func TestScriptsAssemble(t *testing.T) {
	if source := assemble(readLua("* */*")); strings.Contains(source, "<const>") {
		t.Error("a constant is not declared on a line of its own, as `local NAME <const> = VALUE`")
	}
}

func TestInlineConstants(t *testing.T) {
	got := inlineConstants("call('NEVER', KEYS[1], a-NEVER, SHORT_BUCKET_SIZE) -- it's NEVER")
	if want := "call('NEVER', KEYS[1], a-(-1), (4 * (7))) "; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
	defer func() {
		if recover() == nil {
			t.Error("a constant that is not defined was accepted")
		}
	}()
	inlineConstants("return NO_SUCH_CONSTANT")
}

// TestEveryKindHasItsLua needs no Redis.
func TestEveryKindHasItsLua(t *testing.T) {
	source := readLua("kinds/*")
	for _, kind := range algorithm.Kinds() {
		tables := []string{"makers", "kinds"}
		if kind.IsRate() && !kind.HasEntries() {
			tables = append(tables, "gauges")
		}
		for _, table := range tables {
			if entry := table + "[" + luaKindName(kind) + "]"; !strings.Contains(source, entry+" = ") {
				t.Errorf("no file in lua/kinds sets %s", entry)
			}
		}
	}
}

func TestEveryKindHasItsLuaOperations(t *testing.T) {
	server := testenv.StartRedis(t)
	// As MessagePack, the argument is the numbers 1 and 1, which the prelude takes for the time and the slack.
	const argument = "\x01\x01"
	script := assemble(readLua("prelude arithmetic")) + "return type(makeKind(tonumber(ARGV[2]))[ARGV[3]])"
	for _, kind := range algorithm.Kinds() {
		operations := []string{"wait", "take", "report"}
		if kind.IsLimit() {
			operations = append(operations, "refund")
		}
		if kind.HasEntries() {
			operations = append(operations, "open")
		} else {
			operations = append(operations, "decode", "encode")
		}
		for _, operation := range operations {
			if got := server.Text(t, "EVAL", script, "0", argument, fmt.Sprint(int(kind)), operation); got != "function" {
				t.Errorf("%v has no %s in Lua", kind, operation)
			}
		}
	}
}

func TestScriptsRefuseAnUnknownKind(t *testing.T) {
	const unknown, want = 200, "unknown kind of counter: 200"
	s := open(t, Options{URL: testenv.StartRedis(t).URL()})
	e, next := newEncoder("weir"), step(algorithm.SlidingWindow, 1, time.Hour, 0)
	b := &batch{}
	b.add([]*store.Step{next}, appendHashes(nil, []*store.Step{next}), 1)
	e.encode(b, b.lanes, nil, s.clocks())
	arguments := e.argumentTexts()
	arguments[1] = string(appendRules(nil, []terms{{rule: &algorithm.Rule{Kind: unknown}}}, 0))
	client, _ := s.connection.client()
	if err := mainScript().run(t.Context(), client, e.keys, arguments).Error(); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the main script: got %v, want %q", err, want)
	}
	_, err := (&trimmer{store: s}).exec(t.Context(), e.keys, callArguments("cut", 0, unknown, 0, 1, 0))
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the trim script: got %v, want %q", err, want)
	}
}
