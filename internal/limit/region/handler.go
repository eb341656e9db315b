package region

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/weirhq/weir/internal/base/authtoken"
)

// Path is where a node hears from other regions. Its messages change only by
// gaining fields, since regions are upgraded one at a time.
const Path = "/v1/region"

const (
	maxMessageSize = 8 << 20
	maxStepsInCall = 1000
	maxAsksInCall  = 256
)

type peerRequest struct {
	From, To string
	Steps    []sentStep `json:",omitempty"`
	Asks     []ask      `json:",omitempty"`
}

type peerResponse struct {
	Steps  []doneStep `json:",omitempty"`
	Offers []*offer   `json:",omitempty"`
}

// ServeHTTP answers another region.
func (s *Store) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if s.token == "" || !authtoken.Matches(r.Header.Get(authtoken.Header), s.token) {
		w.Header().Set("WWW-Authenticate", authtoken.Header)
		http.Error(w, "the region token is missing or wrong", http.StatusUnauthorized)
		return
	}
	var m peerRequest
	var result peerResponse
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxMessageSize)).Decode(&m)
	switch {
	case err != nil:
	case m.To != s.name || m.From == s.name:
		err = fmt.Errorf("this node is in region %s, and the call is from %.64q for %.64q", s.name, m.From, m.To)
	case len(m.Steps) > maxStepsInCall || len(m.Asks) > maxAsksInCall:
		err = fmt.Errorf("a call has at most %d steps and %d asks", maxStepsInCall, maxAsksInCall)
	default:
		result.Offers, err = s.lend(r.Context(), m.From, m.Asks)
		if err == nil {
			result.Steps, err = s.applyForPeer(r.Context(), m.Steps)
		}
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(result) // A failed write means that the caller has gone.
}
