package client

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
)

// IsUnauthorized reports whether a node refused a call because its token is missing or wrong, or
// lacks the role.
func IsUnauthorized(err error) bool {
	problem, _ := errors.AsType[httperr.Problem](err)
	return problem.Status == http.StatusUnauthorized || problem.Status == http.StatusForbidden ||
		errors.Is(err, ErrUnauthorized)
}

// ErrSlow says that an answer did not begin in time.
var ErrSlow = errors.New("it took too long")

// bodyTime is how long a large answer may take to arrive once it has begun.
const bodyTime = 10 * time.Minute

// Stream makes one call to the admin API, and gives a good answer's body to read.
// That must begin within patience, or with 0 the timeout. It never tries again, but
// after a failure the next call goes to the next node.
func (c *Client) Stream(
	ctx context.Context,
	method, path string,
	body []byte,
	patience time.Duration,
	read func(io.Reader) error,
) error {
	n := c.current.Load()
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(cmp.Or(patience, c.timeout), func() { cancel(ErrSlow) })
	defer timer.Stop()
	request, err := http.NewRequestWithContext(call, method, c.nodes[n%int64(len(c.nodes))]+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set(authtoken.Header, c.token)
	response, err := c.transport.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		timer.Reset(bodyTime)
		if response.StatusCode == http.StatusOK {
			return read(response.Body)
		}
		err = refusalOf(response)
	} else {
		err = fmt.Errorf("%w: %s: %w", ErrNoAnswer, request.URL.Host, err)
	}
	if !errors.Is(ctx.Err(), context.Canceled) {
		c.current.CompareAndSwap(n, n+1)
	}
	return err
}

func refusalOf(response *http.Response) error {
	var r httperr.Problem
	if response.Header.Get("Content-Type") != httperr.ContentType ||
		json.NewDecoder(io.LimitReader(response.Body, maxAnswerSize)).Decode(&r) != nil {
		return fmt.Errorf("%w (%s)", errNotANode, response.Status)
	}
	if r.Status == http.StatusNotFound && r.Type != wire.AdminProblem {
		r.Detail = response.Request.URL.Host + " has no admin API; use the address of a control plane's --admin-listen, by default port 8082"
	}
	return r
}

// Admin is Stream for JSON. A question of bytes is sent as it is.
func (c *Client) Admin(ctx context.Context, method, path string, question, answer any) error {
	return c.exchange(ctx, method, path, 0, question, answer)
}

func (c *Client) exchange(
	ctx context.Context,
	method, path string,
	patience time.Duration,
	question, answer any,
) (err error) {
	body, isRaw := question.([]byte)
	if !isRaw && question != nil {
		body, err = json.Marshal(question)
		if err != nil {
			return err
		}
	}
	return c.Stream(ctx, method, path, body, patience, func(r io.Reader) error {
		if err := json.NewDecoder(r).Decode(answer); err != nil {
			return fmt.Errorf("%w: the answer could not be read: %w", ErrNoAnswer, err)
		}
		return nil
	})
}

// Watch implements fleet.Control.
func (c *Client) Watch(ctx context.Context, cursor fleet.Cursor) (state fleet.State, err error) {
	err = c.exchange(
		ctx,
		http.MethodPost,
		fleet.WatchPath,
		time.Duration(cursor.Wait)*time.Millisecond+cursor.Patience,
		cursor,
		&state,
	)
	if err == nil && state.Epoch == "" {
		err = errNotANode
	}
	return state, err
}

// Report implements fleet.Control.
func (c *Client) Report(ctx context.Context, report fleet.Report) error {
	var answer fleet.Receipt
	err := c.Admin(ctx, http.MethodPost, fleet.ReportPath, report, &answer)
	if err == nil && !answer.Stored {
		err = errNotANode
	}
	return err
}
