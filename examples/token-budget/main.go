// Command token-budget asks a model each line of its input, within a budget of tokens. It calls the
// provider itself: it reserves an estimate first, and settles on the usage that is reported.
//
//	echo 'Say hello' | OPENAI_API_KEY=… go run ./examples/token-budget -provider https://api.openai.com -model gpt-4o-mini
//
// With -node, the budget is in that node's policy, and the calls are to /v1/check and /v1/finish.
package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/weirllm"
)

const (
	chatPath  = "/v1/chat/completions"
	maxOutput = 200
	ownPolicy = "limits: [{name: budget, per: [user], unit: tokens, rate: 250/min, algorithm: sliding_log}]"
)

type assistant struct {
	limiter              *weir.Limiter
	estimator            *weirllm.Estimator
	provider, key, model string
}

// ask reserves the estimated tokens, asks the model, and settles on the tokens that were used. It
// returns an error if the user's budget does not cover the estimate.
func (a *assistant) ask(ctx context.Context, user, question string) (string, error) {
	body, err := json.Marshal(map[string]any{
		"model":                 a.model,
		"max_completion_tokens": maxOutput,
		"messages":              []map[string]string{{"role": "user", "content": question}},
	})
	if err != nil {
		return "", err
	}
	estimate, err := a.estimator.Estimate(chatPath, body, maxOutput)
	if err != nil {
		return "", err
	}
	request := weir.Request{Attrs: weir.Attrs{"user", user, "model", a.model}, Costs: estimate.Costs()}
	d, err := a.limiter.Allow(ctx, request)
	if err != nil {
		return "", err
	}
	defer d.Release()
	if !d.Allowed {
		return "", fmt.Errorf("denied by %s: %s", d.Limit, d.Reason)
	}
	answer, used, err := a.call(ctx, body, estimate)
	// The tokens are spent even if the caller has gone.
	return answer, errors.Join(err, d.Settle(context.WithoutCancel(ctx), used.Costs()...))
}

// call sends the request to the provider, and returns the answer and the tokens used. If the
// provider may have done the work but reported no usage, it returns the estimate as the usage.
func (a *assistant) call(
	ctx context.Context,
	body []byte,
	estimate weirllm.Tokens,
) (answer string, used weirllm.Tokens, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, a.provider+chatPath, bytes.NewReader(body))
	if err != nil {
		return "", weirllm.Tokens{}, err
	}
	request.Header = http.Header{"Authorization": {"Bearer " + a.key}, "Content-Type": {"application/json"}}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", estimate, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", weirllm.Tokens{}, fmt.Errorf("the provider answered %s", response.Status)
	}
	var reply struct {
		Choices []struct{ Message struct{ Content string } }
		Usage   *struct {
			Input  int64 `json:"prompt_tokens"`
			Output int64 `json:"completion_tokens"`
		}
	}
	err = json.NewDecoder(response.Body).Decode(&reply)
	if err != nil || reply.Usage == nil || len(reply.Choices) == 0 {
		return "", estimate, errors.Join(errors.New("the provider's reply lacks an answer or its usage"), err)
	}
	return reply.Choices[0].Message.Content, weirllm.Tokens(*reply.Usage), nil
}

// newLimiter connects to the node, or if node is empty, makes a limiter in this process.
func newLimiter(node string) (*weir.Limiter, error) {
	if node != "" {
		remote := weir.Remote{Nodes: []string{node}, Token: os.Getenv("WEIR_API_TOKEN"), OnFailure: weir.FailClosed}
		return weir.Connect(remote)
	}
	policy, err := weir.ParsePolicy([]byte(ownPolicy))
	if err != nil {
		return nil, err
	}
	return weir.New(weir.Config{Policy: policy})
}

func main() {
	a := &assistant{estimator: weirllm.NewEstimator(), key: os.Getenv("OPENAI_API_KEY")}
	flag.StringVar(&a.provider, "provider", "", "the `URL` of OpenAI or of a compatible server, without /v1")
	flag.StringVar(&a.model, "model", "", "the model's `name`")
	node := flag.String("node", "", "the `URL` of a Weir node")
	flag.Parse()
	if a.provider == "" || a.model == "" {
		log.Fatal("give -provider and -model")
	}
	var err error
	a.limiter, err = newLimiter(*node)
	if err != nil {
		log.Fatal(err)
	}
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		answer, err := a.ask(context.Background(), "demo", lines.Text())
		if err != nil {
			log.Print(err)
			continue
		}
		fmt.Println(answer)
	}
	if err := errors.Join(lines.Err(), a.limiter.Close()); err != nil {
		log.Fatal(err)
	}
}
