package client

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

func TestBothAPIsGiveARefusedTokenAsAProblem(t *testing.T) {
	node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		httperr.New(http.StatusUnauthorized, "the token is wrong").Send(w)
	}))
	defer node.Close()
	c, err := New(Options{Nodes: []string{node.URL}})
	testenv.NoError(t, err)
	defer c.Close()
	_, checkErr := c.Check(t.Context(), &decision.Request{})
	for _, err := range []error{checkErr, c.Admin(t.Context(), http.MethodGet, "/v1/whoami", nil, nil)} {
		problem, _ := errors.AsType[httperr.Problem](err)
		if problem.Detail != "the token is wrong" || !IsUnauthorized(err) {
			t.Errorf("got %#v", err)
		}
	}
}
