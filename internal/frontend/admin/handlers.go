package admin

import (
	"context"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin/advice"
)

// This file has the helpers from which handlers are built.

// queryIfValid runs query, unless reading the call has found a mistake, which it then returns.
func queryIfValid[Out any](c *call, query func(context.Context) (Out, error)) (out Out, err error) {
	if c.err != nil {
		return out, c.err
	}
	return query(c.Context())
}

// queryAfterFlush is like queryIfValid, but first waits for this node to report its latest counts
// and denials to the control plane.
func queryAfterFlush[Out any](a *API, c *call, query func(context.Context) (Out, error)) (Out, error) {
	if c.err == nil && a.Flush != nil {
		ctx, cancel := context.WithTimeout(c.Context(), ownNodeTime)
		defer cancel()
		a.Flush(ctx)
	}
	return queryIfValid(c, query)
}

// listAs returns a function that puts a list under key in a JSON object, so that the response can
// gain more keys later.
func listAs(key string) func(any, error) (any, error) {
	return func(list any, err error) (any, error) { return map[string]any{key: list}, err }
}

// changeFunc makes a change that an actor has asked for, as many methods of control.Plane do.
type changeFunc[In, Out any] = func(context.Context, control.Actor, In) (Out, error)

// change returns the handler for a change that needs only the request's body.
func change[In, Out any](a *API, do changeFunc[In, Out]) handler {
	return func(c *call) (any, error) { return runChange(a, c, maxBodySize, do) }
}

// proposal returns the handler for a call that submits a policy. It is like change, but allows a
// larger body.
func proposal(a *API, do changeFunc[control.Proposal, control.Version]) handler {
	return func(c *call) (any, error) { return runChange(a, c, maxPolicyBodySize, do) }
}

// changeByID returns the handler for a change that needs the request's body, and the number in the
// path parameter called name.
func changeByID[In, Out any](
	a *API,
	name string,
	do func(context.Context, control.Actor, int64, In) (Out, error),
) handler {
	return func(c *call) (any, error) {
		id := c.id(name)
		return runChange(a, c, maxBodySize, func(ctx context.Context, actor control.Actor, in In) (Out, error) {
			return do(ctx, actor, id, in)
		})
	}
}

// runChange decodes a body of up to maxSize bytes, makes the change, and waits for this node to
// apply it. If the result is a policy version or a table's edit, runChange adds a warning if this
// node refused the change. It also adds any advice on what to do to a version's warnings.
func runChange[In, Out any](a *API, c *call, maxSize int64, do changeFunc[In, Out]) (any, error) {
	in := decode[In](c, maxSize)
	if c.err != nil {
		return nil, c.err
	}
	out, err := do(c.Context(), c.actor, in)
	if err != nil {
		return nil, err
	}
	nodeWarnings := a.awaitOwnNode(c)
	switch v := any(&out).(type) {
	case *control.Version:
		for i, warning := range v.Warnings {
			v.Warnings[i] = advice.Add(warning, v.WarningHints[warning])
		}
		v.Warnings = append(v.Warnings, nodeWarnings...)
	case *control.Edited:
		v.Warnings = append(v.Warnings, nodeWarnings...)
	}
	return out, nil
}
