package decisionlog

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// newDecider decides at one instant.
func newDecider(t *testing.T, l *Log, limits string) func(user string) {
	clock := func() int64 { return 1e15 }
	counters, _ := memory.Open(memory.Options{Clock: clock})
	t.Cleanup(func() { _ = counters.Close() })
	p, err := policy.Parse([]byte("limits: [" + limits + "]"))
	if err != nil {
		t.Fatal(err)
	}
	e := engine.New(engine.Options{Store: counters, Policy: p, Clock: clock})
	return func(user string) {
		c := &engine.Call{Request: decision.Request{Attributes: []string{"user", user}}}
		if err := e.Decide(t.Context(), c); err != nil {
			t.Fatal(err)
		}
		l.Decided(c)
	}
}

func linesOf(t *testing.T, l *Log, text *bytes.Buffer) (lines []line) {
	if err := l.Close(); err != nil {
		<-l.stopped // a slow machine
	}
	for text := range strings.Lines(text.String()) {
		lines = append(lines, line{})
		if err := json.Unmarshal([]byte(text), &lines[len(lines)-1]); err != nil {
			t.Fatal(err, text)
		}
	}
	return lines
}

func TestDenialsStayWithinTheBoundAndAFloodHidesNoOne(t *testing.T) {
	var text bytes.Buffer
	l := start(Options{Denials: 100}, &text)
	decide := newDecider(t, l, "{name: a, per: user, rate: 0/s}")
	for range 1000 {
		decide("noisy")
	}
	for i := range 50 {
		decide(fmt.Sprint("<script>\n", i))
	}
	lines := linesOf(t, l, &text)
	written, dropped := l.Counts()
	if got := fmt.Sprint(len(lines), written, dropped, lines[75].Attributes, lines[75].PolicyVersion); got != "100 100 [950 0 0] map[user:<script>\n0] 1" {
		t.Error(got)
	}
	told := int64(0)
	for _, line := range lines {
		told += line.Dropped
	}
	if told < 925 || told > 950 {
		t.Errorf("the lines tell of %d drops", told)
	}
}

func TestAdmissionsAreSampled(t *testing.T) {
	for sample, want := range map[float64][2]int{0: {0, 0}, 0.1: {280, 520}, 1: {4000, 4000}} {
		var text bytes.Buffer
		l := start(Options{Sample: sample}, &text)
		decide := newDecider(t, l, "{name: a, rate: 9999/s}")
		for range 4000 {
			decide("u")
		}
		if lines := linesOf(t, l, &text); len(lines) < want[0] || len(lines) > want[1] || sample > 0 && (lines[0].Sample == nil) != (sample == 1) {
			t.Errorf("a sample of %v has %d lines", sample, len(lines))
		}
	}
}

func TestAStalledOrFailingOutputHoldsUpNoDecision(t *testing.T) {
	reader, writer := io.Pipe()
	l := start(Options{Sample: 1}, writer)
	decide := newDecider(t, l, "{name: a, rate: 1M/s}")
	const sent = maxBufferedLines + 2000
	for range sent {
		decide("u")
	}
	_ = reader.Close()
	_ = l.Close() // it may be slow
	<-l.stopped
	if written, dropped := l.Counts(); written != 0 || dropped[BufferFull] < 1000 || dropped[BufferFull]+dropped[WriteFailed] != sent {
		t.Error(written, dropped)
	}
}

func TestAFolderIsRefusedAndStays(t *testing.T) {
	dir := t.TempDir()
	if _, err := Open(Options{Path: dir}); err == nil {
		t.Error("it was opened")
	}
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		t.Error(err)
	}
}
