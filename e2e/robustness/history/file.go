package history

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
)

// line is one line of a history's file. Exactly one field is set.
type line struct {
	Setup *Setup `json:"setup,omitempty"`
	Fault *Fault `json:"fault,omitempty"`
	Event *Event `json:"event,omitempty"`
	Call  *Call  `json:"call,omitempty"`
}

// Save writes the history to path as JSON Lines, so that grep finds all the calls of one key.
func (h *History) Save(path string) error {
	lines := []line{{Setup: &h.Setup}}
	for i := range h.Faults {
		lines = append(lines, line{Fault: &h.Faults[i]})
	}
	for i := range h.Events {
		lines = append(lines, line{Event: &h.Events[i]})
	}
	for i := range h.Calls {
		lines = append(lines, line{Call: &h.Calls[i]})
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	for _, l := range lines {
		if err := encoder.Encode(l); err != nil {
			return err
		}
	}
	return os.WriteFile(path, text.Bytes(), 0o600)
}

// Load reads a history that Save wrote. It fails on a malformed line, or if the file has no setup.
func Load(path string) (*History, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	h := &History{}
	number := 0
	for content := range bytes.Lines(text) {
		number++
		var l line
		if err := json.Unmarshal(content, &l); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, number, err)
		}
		switch {
		case l.Setup != nil:
			h.Setup = *l.Setup
		case l.Fault != nil:
			h.Faults = append(h.Faults, *l.Fault)
		case l.Event != nil:
			h.Events = append(h.Events, *l.Event)
		case l.Call != nil:
			h.Calls = append(h.Calls, *l.Call)
		default:
			return nil, fmt.Errorf("%s:%d: the line is no setup, fault, event or call", path, number)
		}
	}
	if len(h.Setup.Sources) == 0 {
		return nil, fmt.Errorf("%s has no setup", path)
	}
	return h, nil
}
