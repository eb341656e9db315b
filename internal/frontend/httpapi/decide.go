package httpapi

import (
	"context"
	"errors"
	"net/http"
	"strconv"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/limit/engine"
)

func (a *API) check(w http.ResponseWriter, r *http.Request, x *exchange) error {
	call := a.Engine.NewCall()
	defer a.Engine.Recycle(call)
	if err := x.decoder.Check(&x.body, &call.Request); err != nil {
		return invalid(err)
	}
	ctx := r.Context()
	if call.Wait == 0 {
		ctx = context.WithoutCancel(
			ctx,
		) // the store's timeout bounds it, and watching for a caller who leaves is not free
	}
	if err := a.Engine.Decide(ctx, call); err != nil {
		return err
	}
	a.Dialect.SetHeaders(w.Header(), &call.Decision)
	x.answer = wire.AppendAnswer(x.answer[:0], &call.Decision)
	send(w, wire.StatusOf(call.Decision.Reason), jsonType, x.answer)
	return nil
}

func (a *API) batch(w http.ResponseWriter, r *http.Request, x *exchange) error {
	var calls []*engine.Call
	defer func() {
		for _, call := range calls {
			a.Engine.Recycle(call)
		}
	}()
	err := x.decoder.Batch(&x.body, func() *engine.Request {
		calls = append(calls, a.Engine.NewCall())
		return &calls[len(calls)-1].Request
	})
	if err != nil {
		return invalid(err)
	}
	if index, err := a.Engine.DecideEach(r.Context(), calls); errors.As(err, new(engine.InvalidError)) {
		return wire.InCheck(index, err)
	} else if err != nil {
		return err
	}
	x.answer = append(x.answer[:0], `{"results":[`...)
	for i, call := range calls {
		if i > 0 {
			x.answer = append(x.answer, ',')
		}
		x.answer = wire.AppendAnswer(x.answer, &call.Decision)
	}
	_, version := a.Engine.Policy()
	w.Header().Set("Weir-Policy-Version", strconv.FormatInt(version, 10))
	send(w, http.StatusOK, jsonType, append(x.answer, "]}"...))
	return nil
}

func (a *API) finish(w http.ResponseWriter, r *http.Request, x *exchange) error {
	ticket, usage, err := x.decoder.Finish(&x.body)
	if err != nil {
		return invalid(err)
	}
	repeated, err := a.Engine.Settle(r.Context(), ticket, usage)
	if err == nil {
		sendValue(w, http.StatusOK, jsonType, wire.Finished{Repeated: repeated})
	}
	return err
}

func (a *API) renew(w http.ResponseWriter, r *http.Request, x *exchange) error {
	ticket, err := x.decoder.Renew(&x.body)
	if err != nil {
		return invalid(err)
	}
	hold, err := a.Engine.Renew(r.Context(), ticket)
	if err == nil {
		sendValue(w, http.StatusOK, jsonType, wire.Renewed{Hold: wire.Milliseconds(hold.Milliseconds())})
	}
	return err
}

func (a *API) rules(w http.ResponseWriter, r *http.Request) {
	if p, _ := a.Engine.Policy(); a.Guard.Admit(w, r) {
		sendValue(w, http.StatusOK, jsonType, p.Sources)
	}
}

func (a *API) envoyJSON(w http.ResponseWriter, r *http.Request, x *exchange) error {
	status, answer, err := a.EnvoyJSON(r.Context(), utf8text.TrimBOM(x.body.Bytes()))
	if err == nil {
		send(w, status, jsonType, answer)
	}
	return err
}

func (a *API) forwardAuth(w http.ResponseWriter, r *http.Request) {
	if a.Guard.AdmitProxy(w, r) {
		a.ForwardAuth.ServeHTTP(w, r)
	}
}
