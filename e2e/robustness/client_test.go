package robustness

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// object is the JSON body of a request. The client spells its JSON as the manual does, and uses none
// of the product's types, so that it can drive any release.
type object map[string]any

func (f *fleet) send(method, url string, body object) (status int, content []byte, err error) {
	var encoded []byte
	if body != nil {
		encoded, err = json.Marshal(body)
		if err != nil {
			return 0, nil, err
		}
	}
	request, err := http.NewRequest(method, url, bytes.NewReader(encoded))
	if err != nil {
		return 0, nil, err
	}
	request.Header.Set("Weir-Token", adminToken)
	response, err := f.client.Do(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	content, err = io.ReadAll(response.Body)
	return response.StatusCode, content, err
}

// ask makes a call to the admin API that must succeed. The answer may be nil.
func (n *node) ask(method, path string, body object, answer any) error {
	status, content, err := n.fleet.send(method, "http://"+n.admin+path, body)
	switch {
	case err != nil:
		return err
	case status != http.StatusOK:
		return fmt.Errorf("%s %s on %s: %d %s", method, path, n.name, status, content)
	case answer == nil:
		return nil
	}
	return json.Unmarshal(content, answer)
}

// post makes a call and records it. If there is an answer, read gives its outcome.
func (n *node) post(call *history.Call, url string, body object, read func(status int, content []byte) history.Outcome) {
	call.Node = n.index
	call.Start = n.fleet.recorder.now()
	status, content, err := n.fleet.send(http.MethodPost, url, body)
	if err == nil {
		call.Outcome = read(status, content)
	} else {
		noteFailure(call, err)
	}
	if call.Outcome == history.Invalid {
		call.Detail = fmt.Sprintf("%d %s", status, content)
	}
	n.fleet.recorder.addCall(call)
}

// noteFailure gives the outcome of a call that got no answer.
func noteFailure(call *history.Call, err error) {
	if failed, ok := errors.AsType[*net.OpError](err); ok && failed.Op == "dial" {
		call.Outcome = history.NoEffect
		return
	}
	call.Outcome = history.Unknown
	call.Detail = err.Error()
}

// decision is a recorded check, with the ticket that it got.
type decision struct {
	history.Call
	ticket string
}

func attributes(limit, key string) object { return object{"limit": limit, "key": key} }

// check asks for one request under a limit.
func (n *node) check(limit, key string) decision {
	return n.decide(history.Call{Op: history.Check, Limit: limit, Key: key, Cost: 1}, object{})
}

// spend charges a budget. With isEstimate it gets a ticket, through which some can be refunded.
func (n *node) spend(key string, cost int, isEstimate bool) decision {
	call := history.Call{Op: history.Check, Limit: budget, Key: key, Cost: float64(cost)}
	return n.decide(call, object{"cost": object{"usd": cost}, "final": !isEstimate})
}

func (n *node) peek(key string) decision {
	return n.decide(history.Call{Op: history.Peek, Limit: budget, Key: key}, object{"cost": object{"usd": 0}, "peek": true})
}

func (n *node) decide(call history.Call, body object) decision {
	d := decision{Call: call}
	body["attributes"] = attributes(call.Limit, call.Key)
	n.post(&d.Call, "http://"+n.decisions+"/v1/check", body, d.read)
	return d
}

func (d *decision) read(status int, content []byte) history.Outcome {
	var answer struct {
		Allowed, Degraded bool
		Ticket            string
		RetryAfter        int64 `json:"retry_after_ms"`
		Version           int   `json:"policy_version"`
		Limits            []struct {
			Name      string
			Remaining float64
		}
	}
	if json.Unmarshal(content, &answer) != nil {
		return history.Invalid
	}
	d.ticket = answer.Ticket
	d.Degraded = answer.Degraded
	d.Version = answer.Version
	for _, l := range answer.Limits {
		var edition int
		if _, err := fmt.Sscanf(l.Name, editionPrefix+"%d", &edition); err == nil {
			d.Editions = append(d.Editions, edition)
		} else if l.Name == d.Limit {
			d.Remaining = l.Remaining
		}
	}
	switch {
	case status == http.StatusServiceUnavailable && !answer.Allowed && answer.Degraded:
		return history.Denied
	case len(d.Editions) == 0:
		return history.Invalid
	case status == http.StatusOK && answer.Allowed:
		return history.OK
	case status == http.StatusTooManyRequests && !answer.Allowed:
		d.RetryAfter = time.Duration(answer.RetryAfter) * time.Millisecond
		return history.Denied
	}
	return history.Invalid
}

// finish ends a check's ticket, and refunds that much of a budget's charge.
func (n *node) finish(check decision, refund int) {
	call := history.Call{Op: history.Finish, Limit: check.Limit, Key: check.Key, Cost: float64(refund), CheckID: check.ID}
	body := object{"ticket": check.ticket}
	if check.Limit == budget {
		body["used"] = object{"usd": int(check.Cost) - refund}
	}
	n.post(&call, "http://"+n.decisions+"/v1/finish", body, func(status int, _ []byte) history.Outcome {
		switch status {
		case http.StatusOK:
			return history.OK
		case http.StatusGone:
			return history.NoEffect
		case http.StatusServiceUnavailable:
			return history.Unknown
		}
		return history.Invalid
	})
}

// reset empties a budget's counter. With a warning, the nodes go on trying.
func (n *node) reset(key string) {
	call := history.Call{Op: history.Reset, Limit: budget, Key: key}
	body := object{"limit": budget, "attributes": attributes(budget, key), "reason": "a robustness run"}
	n.post(&call, "http://"+n.admin+"/v1/counters/reset", body, func(status int, content []byte) history.Outcome {
		var receipt struct{ Warnings []string }
		switch {
		case !slices.Contains([]int{http.StatusOK, http.StatusServiceUnavailable}, status) || json.Unmarshal(content, &receipt) != nil:
			return history.Invalid
		case status == http.StatusOK && len(receipt.Warnings) == 0:
			return history.OK
		}
		return history.Unknown
	})
}
