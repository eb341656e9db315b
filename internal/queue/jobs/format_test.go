package jobs

import (
	"crypto/aes"
	"crypto/cipher"
	"fmt"
	"reflect"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Users have these bytes stored, so none may change.
func TestWhatIsStoredStaysTheSame(t *testing.T) {
	block, _ := aes.NewCipher(make([]byte, 32))
	secret, _ := cipher.NewGCMWithNonceSize(block, len(token{}))
	at, job := time.UnixMilli(1e12).UTC(), ref{token{1}, broker.Position{Partition: 999, Offset: 1 << 40}}
	j := record{job, 2, at, at.Add(time.Hour), token{3}, token{4}, []byte("body"), 0, time.Time{}}
	n := note{Dead, 2, 3, at, Failed, "fault", job.at, []byte("answer")}
	c, p := claim{job, token{4}, at, time.Second, false}, &Pause{"olga", "why", at}
	for _, pair := range [][2]string{
		{broker.Prefix("weir", "route.orders"), "weir-route-orders-4553a97f-v1"},
		{digestOf([]byte("a"), []byte("b")).String(), "h4tbmbr5jndon4opqhyxcpje2e"},
		{job.seal(secret), "aeaaaaaaaaaaaaaaaaaaaaaaacottbeu4sdhhxdh2krklhmd2cmlj27lzaa6dcy2"},
		{fmt.Sprintf("%x", j.encode()), "020480c0a8ca9a3a80fadfcd9a3ace0f80808080804020010000000000000000000000000000002003000000000000000000000000000000200400000000000000000000000000000008626f6479"},
		{fmt.Sprintf("%x", n.encode()), "02040680c0a8ca9a3ace0f80808080804008646561640c6661696c65640a6661756c740c616e73776572"},
		{fmt.Sprintf("%x", c.encode()), "0280c0a8ca9a3ace0f80808080804020010000000000000000000000000000002004000000000000000000000000000000d00f"},
		{fmt.Sprintf("%x", p.encode()), "0280c0a8ca9a3a086f6c676106776879"},
	} {
		if pair[0] != pair[1] {
			t.Errorf("got %s, want %s", pair[0], pair[1])
		}
	}
	readJob, _ := unseal(secret, job.seal(secret))
	readRecord, _ := decodeRecord(j.encode())
	readNote, _ := decodeNote(n.encode())
	readClaim, _ := decodeClaim(c.encode())
	readPause, _ := decodePause(p.encode())
	if got, want := []any{readJob, readRecord, readNote, readClaim, readPause}, []any{job, j, n, c, p}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestNoCutOrLaterRecordIsRead(t *testing.T) {
	whole := (&record{body: []byte("body")}).encode()
	for size := range len(whole) {
		if _, err := decodeRecord(whole[:size]); err == nil {
			t.Errorf("%d of %d bytes were read as a job", size, len(whole))
		}
	}
	whole[0] += 2
	if _, err := decodeRecord(whole); err == nil {
		t.Error("a later format was read")
	}
}

func TestBackoffDoublesWithinItsBounds(t *testing.T) {
	w := &worker{WorkOptions: WorkOptions{}.WithDefaults()}
	for failures, most := range map[int64]time.Duration{1: time.Second, 2: 2 * time.Second, 9: 256 * time.Second, 10: 5 * time.Minute, 1000: 5 * time.Minute} {
		seen := map[time.Duration]bool{}
		for range 100 {
			wait := w.backoff(failures)
			seen[wait] = true
			if wait < most/2 || wait > most {
				t.Fatalf("after %d failures: %v", failures, wait)
			}
		}
		if len(seen) < 50 {
			t.Errorf("after %d failures there is no jitter", failures)
		}
	}
}
