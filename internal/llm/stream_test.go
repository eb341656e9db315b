package llm

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

const (
	word     = `data: {"choices":[{"delta":{"content":" 世界"},"logprobs":{"content":[{"text":"no"}]}}],"usage":null}` + "\n\n"
	counted  = `data: {"choices":[],"usage":{"prompt_tokens":20,"completion_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}}` + "\n\n"
	done     = "data: [DONE]\n\n"
	started  = "event: message_start\n" + `data: {"type":"message_start","message":{"usage":{"input_tokens":5,"cache_read_input_tokens":30,"cache_creation_input_tokens":2,"output_tokens":1}}}` + "\n\n"
	thought  = `data: {"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":" hello"}}` + "\n\n"
	answered = `data: {"type":"response.output_text.delta","delta":" hello"}` + "\n\n"
	failed   = `data: {"error":{"message":"overloaded"}}` + "\n\n"
)

func delta(output int) string {
	return fmt.Sprintf(`data: {"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"input_tokens":null,"output_tokens":%d}}`+"\n\n", output)
}

// streams has each one's usage, with an estimate of 100 for the prompt, and whether that was reported.
var streams = map[string]string{
	word + word + counted + done:                       "{20 4 0 9} true",
	"\ufeff" + counted + ": a comment\n\n\n\n":         "{20 4 0 9} true",
	word + strings.TrimSpace(counted):                  "{20 4 0 9} true",
	word + word + word + word[:30]:                     "{100 0 0 3} false",
	word + word + done:                                 "{100 0 0 2} false",
	word + counted + word + word:                       "{20 4 0 11} false",
	word + failed:                                      "{100 0 0 1} false",
	failed:                                             "{0 0 0 0} true",
	started + thought + delta(5) + delta(8):            "{37 30 2 8} true",
	started + thought + thought + thought:              "{37 30 2 3} false",
	started + "data: {\"type\":\"error\"}\n\n":         "{37 30 2 1} false",
	"data:{\"usage\":\ndata:{\"total_tokens\":6}}\n\n": "{6 0 0 0} true",
	`data: {"choices":[{"text":" hello"}],"usage":{"prompt_tokens":0,"completion_tokens":0}}` + "\n\n":                                                     "{100 0 0 1} false",
	`data: {"choices":[{"text":" hello"}],"usage":{"prompt_tokens":3.0,"completion_tokens":2,"total_tokens":50}}` + "\n\n":                                 "{3 0 0 47} true",
	answered + `data: {"type":"response.output_text.done","text":" hello"}` + "\n\n":                                                                       "{100 0 0 1} false",
	answered + `data: {"type":"response.incomplete","response":{"usage":{"input_tokens":9,"output_tokens":4,"input_tokens_details":{"cached_tokens":8}}}}`: "{9 8 0 4} true",
	`data: {"type":"response.failed","response":{"usage":null}}` + "\n\n":                                                                                  "{0 0 0 0} true",
}

func run(text string, hides bool, nextSize func() int) (passed, result string) {
	s := tokenizer().NewStream(hides)
	for rest := []byte(text); len(rest) > 0; {
		size := min(nextSize(), len(rest))
		passed, rest = passed+string(s.Pass(rest[:size])), rest[size:]
	}
	passed += string(s.End())
	return passed, fmt.Sprint(s.Result(100))
}

func TestAnySplitOfAStreamGivesTheSame(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(3, 4))
	for stream, want := range streams {
		for _, lineEnd := range []string{"\n", "\r\n", "\r"} {
			text := strings.ReplaceAll(stream, "\n", lineEnd)
			for most := range 60 {
				nextSize := func() int { return 1 + random.IntN(1+most*most) }
				passed, result := run(text, false, nextSize)
				testenv.EqualText(t, text, passed+result, text+want)
				if strings.Contains(stream, word+counted) {
					passed, result = run(text, true, nextSize)
					testenv.EqualText(t, text, passed+result, strings.ReplaceAll(strings.Replace(stream, counted, "", 1), "\n", lineEnd)+want)
				}
			}
		}
	}
}

func TestAnEventIsPassedAsSoonAsItIsWhole(t *testing.T) {
	s := tokenizer().NewStream(true)
	testenv.EqualText(t, "a part", len(s.Pass([]byte(word[:20]))), 0)
	testenv.EqualText(t, "the rest", string(s.Pass([]byte(word[20:]+word[:5]))), word)
	testenv.EqualText(t, "a last event that the meter has yet to read", len(tokenizer().NewStream(false).Pass([]byte("data: [DONE]\n"))), 0)
	testenv.EqualText(t, "what is no event", string(tokenizer().NewStream(true).Pass([]byte("{}\n{"))), "{}\n{")
}

func TestAnEndlessEventIsNotKept(t *testing.T) {
	t.Parallel()
	s, chunk, passed := tokenizer().NewStream(true), []byte(strings.Repeat("x", 1<<20)), 0
	for range 34 {
		passed += len(s.Pass(chunk))
	}
	passed += len(s.Pass([]byte("\n\n" + counted)))
	testenv.EqualText(t, "bytes passed and kept, and the usage", fmt.Sprint(passed, len(s.held), s.reported.usage()), fmt.Sprint(34<<20+2, 0, Usage{20, 4, 0, 9}))
}

func FuzzStream(f *testing.F) {
	for stream := range streams {
		f.Add(stream, uint64(1))
		f.Add(strings.ReplaceAll(stream, "\n", "\r\n"), uint64(2))
	}
	f.Fuzz(func(t *testing.T, text string, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		for _, hides := range []bool{false, true} {
			whole, want := run(text, hides, func() int { return len(text) })
			passed, got := run(text, hides, func() int { return 1 + random.IntN(8) })
			if passed != whole || got != want || strings.Contains(got, "-") || passed != text && (!hides || !strings.Contains(text, "usage") && !strings.Contains(text, `\u`)) {
				t.Errorf("%q gave %q %s in parts, and %q %s whole", text, passed, got, whole, want)
			}
		}
	})
}

func TestReplies(t *testing.T) {
	for reply, want := range map[string]string{
		`{"data":[{"embedding":[1,2]}],"usage":{"prompt_tokens":8,"total_tokens":8}}`:                                                                                                                  "true {8 0 0 0} true",
		`{"usage":{"input_tokens":3,"output_tokens":2},"content":[{"type":"text","text":"a b c d e"}]}`:                                                                                                "true {3 0 0 2} true",
		`{"choices":[{"message":{"content":"hello world","tool_calls":[{"function":{"arguments":"{}"}}]}}]}`:                                                                                           "true {100 0 0 3} false",
		`{"usage":{"prompt_tokens":9,"completion_tokens":1,"cache_read_input_tokens":5}}`:                                                                                                              "true {9 5 0 1} true",
		`{"usage":{"prompt_tokens":-9,"completion_tokens":1e30}}`:                                                                                                                                      "true {100 0 0 1000000000} false",
		`{"usage":{"input_tokens":23,"output_tokens":1,"iterations":[{"type":"compaction","input_tokens":100,"cache_read_input_tokens":80,"output_tokens":4},{"input_tokens":23,"output_tokens":1}]}}`: "true {203 80 0 5} true",
		`{"usage":{"input_tokens":23,"output_tokens":1,"iterations":3}}`:                                                                                                                               "true {23 0 0 1} true",
		`{"error":{"message":"no"}}`: "true {0 0 0 0} true", `<html>`: "false {100 0 0 0} false",
	} {
		m := tokenizer().NewMeter()
		isWhole := m.ReadReply(strings.NewReader(reply))
		u, isReported := m.Result(100)
		testenv.EqualText(t, reply, fmt.Sprint(isWhole, u, isReported), want)
	}
}

func FuzzReply(f *testing.F) {
	f.Add(`{"choices":[{"message":{"content":"a"}}],"usage":{"prompt_tokens":9,"completion_tokens":1,"cache_read_input_tokens":5,"iterations":[{"input_tokens":2}]}}`)
	f.Fuzz(func(t *testing.T, reply string) {
		m := tokenizer().NewMeter()
		m.ReadReply(strings.NewReader(reply))
		if u, _ := m.Result(100); min(u.Cached, u.CacheWrite, u.Output) < 0 || u.Cached+u.CacheWrite > u.Input {
			t.Fatalf("got %+v", u)
		}
	})
}

func TestAWatcherPassesAnyAmountOfTextAndFindsASplitSecret(t *testing.T) {
	event := func(text string) string { return fmt.Sprintf(`data: {"choices":[{"delta":{"content":%q}}]}`, text) }
	w := NewWatcher([]string{"sk-secret"})
	harmless := event(strings.Repeat("word ", chunkSize)) + "\n\n" + counted + event("sk-se") + "\n\n"
	if got := w.Pass([]byte(harmless + event("cret"))); string(got) != harmless || w.HasLeakedSecret() {
		t.Errorf("it passed %d of %d bytes, and found a secret: %t", len(got), len(harmless), w.HasLeakedSecret())
	}
	w.End()
	if !w.HasLeakedSecret() {
		t.Error("the last event completed the secret unnoticed")
	}
}
