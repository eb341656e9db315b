package redis

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/testenv"
)

// TestScriptsAssemble fails if a Lua file uses a constant that is not defined.
func TestScriptsAssemble(t *testing.T) {
	if source := assemble("* kinds/*"); strings.Contains(source, "<const>") {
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
	// As MessagePack, the argument is the one number 1, which the prelude takes for the time.
	const argument = "\x01"
	script := assemble("prelude kinds/*") + "return type(makeKind(tonumber(ARGV[2]))[ARGV[3]])"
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
	call := maintenanceCall{script: stepsScript(), keys: []string{"weir:key"}, rules: []terms{{rule: &algorithm.Rule{Kind: unknown}}}}
	if _, err := s.run(t.Context(), call); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the main script: got %v, want %q", err, want)
	}
	_, err := (&trimmer{store: s}).exec(t.Context(), call.keys, callArguments("cut", 0, unknown, 0, 1, 0))
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("the trim script: got %v, want %q", err, want)
	}
}
