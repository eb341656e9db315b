package decision

import "time"

// ResetLife is how long nodes keep acting on an order to reset a counter.
const ResetLife = 5 * time.Minute

// Counter names one counter of a limit, in a form that lets any node reset it. Its JSON is a
// stored format.
type Counter struct {
	// Limit is the limit's name, and Key is the counter's key as operators see it.
	Limit string `json:"limit"`
	Key   string `json:"key"`
	// Charges identifies what to reset, as encoded store charges: first for the caller's guarantee,
	// if there is one, and then for the limit's main counter.
	Charges []byte `json:"charges,omitempty"`
	// Lacks lists the attributes that the limit counts by, but that the operator did not give.
	Lacks []string `json:"-"`
}
