package region

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/weirhq/weir/internal/base/authtoken"
)

// Path is the URL path at which a node serves other regions. The messages there may change only by
// gaining fields, since regions are upgraded one at a time.
const Path = "/v1/region"

const (
	maxMessageSize = 8 << 20
	maxStepsInCall = 1000
	maxAsksInCall  = 256
)

// peerRequest is the JSON body of a call from one region to another. It carries steps on counters
// whose home is the receiver, and requests for loans.
type peerRequest struct {
	From, To string
	Steps    []sentStep `json:",omitempty"`
	Asks     []ask      `json:",omitempty"`
}

// peerResponse has one result for each step of a peerRequest, and one offer or nil for each ask.
type peerResponse struct {
	Steps  []doneStep `json:",omitempty"`
	Offers []*offer   `json:",omitempty"`
}

// ServeHTTP handles a call from another region: it responds to the requests for loans, and applies
// the steps to this region's store. It responds with 401 for a wrong token, and 400 for a malformed
// or misdirected call.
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
