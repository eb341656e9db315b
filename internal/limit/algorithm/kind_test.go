package algorithm

import (
	"fmt"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"testing"
)

func TestStoredNumbersAndLettersStay(t *testing.T) {
	const letters = " tlfwspn\x00r"
	for i, kind := range []Kind{TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog, Permits, Note, TicketRecord, LogRecord} {
		if int(kind) != i+1 || kind.KeyLetter() != letters[i+1] {
			t.Errorf("%v is stored as %d and %q, want %d and %q", kind, uint8(kind), kind.KeyLetter(), i+1, letters[i+1])
		}
	}
}

func TestEveryKindHasItsProperties(t *testing.T) {
	source, err := os.ReadFile("kind.go")
	if err != nil {
		t.Fatal(err)
	}
	declared := regexp.MustCompile(`(?m)^\t(\w+) +Kind = (\d+)$`).FindAllStringSubmatch(string(source), -1)
	if len(declared) < int(LogRecord) {
		t.Fatalf("found only %d kinds in kind.go", len(declared))
	}
	owners := map[string]string{}
	for _, match := range declared {
		number, _ := strconv.Atoi(match[2])
		kind, p := Kind(number), kinds[number]
		if p.name == "" || p.family == unknownFamily || kind != TicketRecord && (p.keyLetter == 0 || p.slots == 0) || kind.IsRate() != (p.listed > 0) {
			t.Errorf("the row of %s in the table of kinds is incomplete: %+v", match[1], p)
		}
		unique := []string{"name " + p.name, fmt.Sprintf("letter %q", p.keyLetter)}
		if kind.IsRate() {
			unique = append(unique, fmt.Sprint("position ", p.listed))
		}
		for _, value := range unique {
			if owner, ok := owners[value]; ok {
				t.Errorf("%s and %s share the %s", owner, match[1], value)
			}
			owners[value] = match[1]
		}
	}
}

// operations calls each operation of a rule on a counter that is in use.
var operations = map[string]func(*Rule, *Counter){
	"Advance": func(r *Rule, c *Counter) { r.Advance(c, 1) },
	"Wait":    func(r *Rule, c *Counter) { r.Wait(c, 1, 1) },
	"Take":    func(r *Rule, c *Counter) { r.Take(c, 1, 1, 1) },
	"Refund":  func(r *Rule, c *Counter) { r.Refund(c, 1, 1, 1, Receipt{}) },
	"Report":  func(r *Rule, c *Counter) { r.Report(c, 1) },
	"Expand":  func(r *Rule, _ *Counter) { r.Expand(Condensed{Expires: 2}) },
}

func panicOf(call func()) (value any) {
	defer func() { value = recover() }()
	call()
	return nil
}

func sampleRule(kind Kind) *Rule {
	return &Rule{Kind: kind, Limit: 10, Period: 1e6, Num: 1, Den: 1e5, Ceiling: 1000, Text: "text"}
}

func TestEveryKindHasItsOperations(t *testing.T) {
	for _, kind := range Kinds() {
		for name, operation := range operations {
			rule := sampleRule(kind)
			var c Counter
			if failure := panicOf(func() { rule.Take(&c, 1, 1, 1); operation(rule, &c) }); failure != nil {
				t.Errorf("%s of %v: %v", name, kind, failure)
			}
			if slices.ContainsFunc(c.State[kind.Slots():], func(n int64) bool { return n != 0 }) {
				t.Errorf("%s of %v uses more than its %d slots: %v", name, kind, kind.Slots(), c.State)
			}
		}
	}
}

func TestOtherKindsAreRefused(t *testing.T) {
	for number := range math.MaxUint8 + 1 {
		kind := Kind(number)
		if slices.Contains(Kinds(), kind) {
			continue
		}
		if sampleRule(kind).IsValid() {
			t.Errorf("a rule of kind %d is valid", number)
		}
		for name, operation := range operations {
			failure := panicOf(func() { operation(sampleRule(kind), &Counter{State: State{expires: 2}}) })
			if fmt.Sprint(failure) != kind.Unhandled().Error() {
				t.Errorf("%s of kind %d: got %v", name, number, failure)
			}
		}
	}
}
