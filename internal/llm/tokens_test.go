package llm

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tiktoken-go/tokenizer/codec"

	"github.com/weirhq/weir/internal/testenv"
)

var tokenizer = sync.OnceValue(NewTokenizer)

const chinese = "限流器用于控制请求的速率，防止后端服务在流量高峰时被压垮。每个租户都有自己的配额，超过配额的请求会被拒绝，并告知何时可以重试。"

func TestCountsAreTheLibrarys(t *testing.T) {
	t.Parallel()
	library, texts := codec.NewO200kBase(), []string{chinese, "Привет, МИР! こんにちは世界。नमस्ते दुनिया مرحبا 👩‍👩‍👧 ǅungla"}
	for _, name := range []string{"pieces.go", "request.go", filepath.Join("..", "..", "docs", "gateway", "gateway.md")} {
		text, err := os.ReadFile(name)
		testenv.EqualText(t, name, err, nil)
		texts = append(texts, string(text))
	}
	atoms := strings.Split("a|B|the|The|THE|HTTPServer| |  |\t|\n|\r\n|\u00a0|\u3000|'s|'LL|'re|'|/|//|.|-->|1|23|٣|Ⅻ|世|界|é|e\u0301|\u0301|ǅ|ʰ|😀|_|\x00|я|Я", "|")
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		text := ""
		for range 1 + random.IntN(10) {
			text += atoms[random.IntN(len(atoms))]
		}
		texts = append(texts, text)
	}
	// The library ends such a run at its first line's end, against its own pattern.
	blankLines := regexp.MustCompile(`[\r\n][\t \x{a0}\x{3000}]+[\r\n]`)
	testenv.EqualText(t, "a blank line with a space", tokenizer().Count([]byte("\n \n")), 1)
	for _, text := range slices.DeleteFunc(texts, blankLines.MatchString) {
		want, _ := library.Count(text)
		testenv.EqualText(t, fmt.Sprintf("%q", text), tokenizer().Count([]byte(text)), want)
	}
}

func TestLongRunsAreCountedClosely(t *testing.T) {
	t.Parallel()
	for _, unit := range []string{"a", " ", "世界和平", "=", "abcdefg"} {
		text := strings.Repeat(unit, 3000)
		want, _ := codec.NewO200kBase().Count(text)
		if got := tokenizer().Count([]byte(text)); got < int64(want)*95/100 || got > int64(want)*105/100+1 {
			t.Errorf("%q: got %d, and the library %d", unit, got, want)
		}
	}
}

func TestATallyOfPartsIsThatOfTheWhole(t *testing.T) {
	text, _ := os.ReadFile("request.go")
	sum := tally{tokenizer: tokenizer()}
	for i := 0; i < len(text); i += 5 {
		sum.add(text[i:min(i+5, len(text))])
	}
	testenv.EqualText(t, "tokens", sum.total(), tokenizer().Count(text))
}

func BenchmarkCount(b *testing.B) {
	prose, _ := os.ReadFile(filepath.Join("..", "..", "docs", "gateway", "gateway.md"))
	code, _ := os.ReadFile("request.go")
	library := codec.NewO200kBase()
	for name, text := range map[string][]byte{"prose": prose[:4096], "code": code[:4096], "chinese": []byte(strings.Repeat(chinese, 30)[:4095])} {
		b.Run(name+"/weir", func(b *testing.B) {
			for t := tokenizer(); b.Loop(); {
				t.Count(text)
			}
		})
		b.Run(name+"/library", func(b *testing.B) {
			for b.Loop() {
				_, _ = library.Count(string(text))
			}
		})
	}
}
