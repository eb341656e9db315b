package queueing

import (
	"fmt"
	"reflect"
	"testing"
)

// Users have these bytes in their queues, so they must always read the same.
const (
	firstRequest  = "\x02\bPOST\x02h\x04/o\x06a=1\bbody\x02A\x021"
	firstResponse = "\x02\x92\x03\x06why\bbody\x02A\x021"
)

func TestWhatIsQueuedStaysReadable(t *testing.T) {
	request, requestErr := decodeRequest([]byte(firstRequest))
	answer, err := decodeResponse([]byte(firstResponse))
	if got, want := fmt.Sprint(request, requestErr, answer, err), "{POST h /o a=1 map[A:[1]] [98 111 100 121]} <nil> {201 map[A:[1]] [98 111 100 121] why} <nil>"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func FuzzStored(f *testing.F) {
	f.Add([]byte(firstRequest))
	f.Add([]byte(firstResponse))
	f.Fuzz(func(t *testing.T, content []byte) {
		if s, err := decodeRequest(content); err == nil {
			if again, err := decodeRequest(s.encode()); err != nil || !reflect.DeepEqual(s, again) {
				t.Fatalf("%+v came back as %+v: %v", s, again, err)
			}
		}
		if s, err := decodeResponse(content); err == nil {
			if again, err := decodeResponse(s.encode()); err != nil || !reflect.DeepEqual(s, again) {
				t.Fatalf("%+v came back as %+v: %v", s, again, err)
			}
		}
	})
}
