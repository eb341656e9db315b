package robustness

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// chat is a call to a model, and how its client behaves.
type chat struct {
	script
	words    int
	isStream bool
	// capField is the field that holds maxOutput, or empty for a call with no cap.
	capField  string
	maxOutput int
	// hangsUp makes the client leave at a stream's first text, or soon after it asked for a whole reply.
	hangsUp bool
}

// longestAnswer is within the 16,384 tokens that a stream with no cap is charged if its usage never comes.
const longestAnswer = 16_000

// uncappedChat is what an SDK sends by default.
func uncappedChat(r *rand.Rand) chat {
	return chat{
		script: script{
			Length:      longestAnswer - r.IntN(longestAnswer/2),
			PromptError: r.IntN(4),
			Takes:       time.Duration(100+r.IntN(400)) * time.Millisecond,
		},
		words:    1 + r.IntN(40),
		isStream: r.IntN(2) == 0,
	}
}

// cappedChat has a cap that cuts some answers short. A few fit a node's part of an outage's allowance.
func cappedChat(r *rand.Rand) chat {
	c := uncappedChat(r)
	c.capField = pick(r, "max_tokens", "max_completion_tokens")
	c.maxOutput = pick(r, 300, longestAnswer*3/4, longestAnswer, 2*longestAnswer)
	return c
}

// abandonedChat is left by its client. Half of them outlast the gateway's wait for the usage.
func abandonedChat(r *rand.Rand) chat {
	c := pick(r, uncappedChat, cappedChat)(r)
	c.hangsUp = true
	c.Takes = pick(r, 500*time.Millisecond, 2500*time.Millisecond)
	return c
}

func anyChat(r *rand.Rand) chat {
	return pick(r, uncappedChat, uncappedChat, cappedChat, cappedChat, abandonedChat)(r)
}

// chats calls a model in bursts, which ask for about twice a tenant's budget before the next tenant's
// turn. One call of each burst is an earlier tenant's, whose budget must stay spent.
func chats(draw func(*rand.Rand) chat) workload {
	const burstSize, burstsPerTenant = 10, 6
	return func(d *driver) {
		var tenants []string
		for turn := 0; d.sleep(700 * time.Millisecond); turn++ {
			if turn%burstsPerTenant == 0 {
				tenants = append(tenants, d.newKey("tenant"))
			}
			for i := range burstSize {
				c := draw(d.Rand)
				c.Request = d.newKey("chat")
				c.Tenant = tenants[len(tenants)-1]
				if i == 0 {
					c.Tenant = pick(d.Rand, tenants...)
				}
				via := d.anyNode()
				d.start(func() { via.askModel(c) })
			}
		}
	}
}

func (c chat) request(ctx context.Context, gateway string) (*http.Request, error) {
	message := object{"role": "user", "content": strings.Repeat(" hello", c.words)}
	body := object{"model": "mock", "messages": []object{message}, "stream": c.isStream, "metadata": c.script}
	if c.capField != "" {
		body[c.capField] = c.maxOutput
	}
	encoded, err := json.Marshal(body)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+gateway+chatPath, bytes.NewReader(encoded))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("X-Tenant", c.Tenant)
	return request, nil
}

// askModel makes the call and records it.
func (n *node) askModel(c chat) {
	ctx, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	request, err := c.request(ctx, n.gateway)
	if err != nil {
		n.fleet.t.Error(err)
		return
	}
	if c.hangsUp && !c.isStream {
		time.AfterFunc(200*time.Millisecond, hangUp)
	}
	call := history.Call{
		Op: history.AskModel, Node: n.index, Start: n.fleet.recorder.now(), Limit: modelBudget, Key: c.Tenant, Request: c.Request,
	}
	defer n.fleet.recorder.addCall(&call)
	response, err := n.fleet.client.Do(request)
	if err != nil {
		noteFailure(&call, err)
		return
	}
	defer response.Body.Close()
	call.Degraded = response.Header.Get("Weir-Degraded") != ""
	if response.StatusCode == http.StatusOK && c.hangsUp {
		call.Outcome = history.OK
		_, _ = response.Body.Read(make([]byte, 1)) // The client leaves whether or not the text comes.
		return
	}
	content, err := io.ReadAll(response.Body)
	switch response.StatusCode {
	case http.StatusOK:
		call.Outcome = history.OK
		call.Complete = err == nil
	case http.StatusTooManyRequests:
		call.Outcome = history.Denied
	case http.StatusServiceUnavailable:
		call.Outcome = history.Unknown
		call.Detail = string(content)
	default:
		call.Outcome = history.Invalid
		call.Detail = fmt.Sprintf("%d %s", response.StatusCode, content)
	}
}
