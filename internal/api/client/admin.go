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

// IsUnauthorized reports whether a node refused a call because the token is missing, is wrong, or
// lacks the required role.
func IsUnauthorized(err error) bool {
	problem, _ := errors.AsType[httperr.Problem](err)
	return problem.Status == http.StatusUnauthorized || problem.Status == http.StatusForbidden
}

// ErrSlow means that a response from the admin API did not arrive within its timeout.
var ErrSlow = errors.New("it took too long")

// bodyTimeout is how long a response body may take to arrive after its headers.
const bodyTimeout = 10 * time.Minute

// Stream makes one call to the admin API, and blocks until it is done. If the status is 200, it
// passes the body to read and returns read's error. If the node refuses the call, the error is an
// httperr.Problem.
//
// The response must begin within timeout, or within the client's own timeout if that is 0. Stream
// never retries, but after a failure the next call goes to the next node.
func (c *Client) Stream(
	ctx context.Context,
	method, path string,
	body []byte,
	timeout time.Duration,
	read func(io.Reader) error,
) error {
	n := c.current.Load()
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(cmp.Or(timeout, c.timeout), func() { cancel(ErrSlow) })
	defer timer.Stop()
	request, err := http.NewRequestWithContext(call, method, c.nodes[n%int64(len(c.nodes))]+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set(authtoken.Header, c.token)
	response, err := c.transport.RoundTrip(request)
	if err == nil {
		defer response.Body.Close()
		timer.Reset(bodyTimeout)
		if response.StatusCode == http.StatusOK {
			return read(response.Body)
		}
		err = responseError(response)
	} else {
		err = fmt.Errorf("%w: %s: %w", ErrNoResponse, request.URL.Host, err)
	}
	if !errors.Is(ctx.Err(), context.Canceled) {
		c.current.CompareAndSwap(n, n+1)
	}
	return err
}

// responseError returns the httperr.Problem in a failed response, or errNotANode if it has none.
func responseError(response *http.Response) error {
	var problem httperr.Problem
	if response.Header.Get("Content-Type") != httperr.ContentType ||
		json.NewDecoder(io.LimitReader(response.Body, maxResponseSize)).Decode(&problem) != nil {
		return fmt.Errorf("%w (%s)", errNotANode, response.Status)
	}
	if problem.Status == http.StatusNotFound && problem.Type != wire.AdminProblem {
		problem.Detail = response.Request.URL.Host +
			" has no admin API; use the address of a control plane's --admin-listen, by default port 8082"
	}
	return problem
}

// Admin is like Stream, but sends payload as JSON and decodes the response into result. A payload
// of type []byte is sent unchanged, and a nil payload sends no body.
func (c *Client) Admin(ctx context.Context, method, path string, payload, result any) error {
	return c.adminJSON(ctx, method, path, 0, payload, result)
}

// adminJSON is like Admin, with a timeout for the start of the response.
func (c *Client) adminJSON(
	ctx context.Context,
	method, path string,
	timeout time.Duration,
	payload, result any,
) (err error) {
	body, isRaw := payload.([]byte)
	if !isRaw && payload != nil {
		body, err = json.Marshal(payload)
		if err != nil {
			return err
		}
	}
	return c.Stream(ctx, method, path, body, timeout, func(r io.Reader) error {
		if err := json.NewDecoder(r).Decode(result); err != nil {
			return fmt.Errorf("%w: the response could not be read: %w", ErrNoResponse, err)
		}
		return nil
	})
}

// Watch implements fleet.Control. It blocks for up to the cursor's Wait plus its Timeout for the
// response to begin.
func (c *Client) Watch(ctx context.Context, cursor fleet.Cursor) (state fleet.State, err error) {
	timeout := time.Duration(cursor.Wait)*time.Millisecond + cursor.Timeout
	err = c.adminJSON(ctx, http.MethodPost, fleet.WatchPath, timeout, cursor, &state)
	if err == nil && state.Epoch == "" {
		err = errNotANode
	}
	return state, err
}

// Report implements fleet.Control. It returns nil only if the control plane confirms that it has
// stored the report.
func (c *Client) Report(ctx context.Context, report fleet.Report) error {
	var result fleet.Receipt
	err := c.Admin(ctx, http.MethodPost, fleet.ReportPath, report, &result)
	if err == nil && !result.Stored {
		err = errNotANode
	}
	return err
}
