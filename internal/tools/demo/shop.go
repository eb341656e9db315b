package demo

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// shop is the toy backend. It slows down with the requests that it has in hand.
type shop struct {
	*http.Server
	url    string
	isDown atomic.Bool
	busy   atomic.Int64
}

func openShop() (*shop, error) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &shop{url: "http://" + socket.Addr().String()}
	s.Server = &http.Server{Handler: http.HandlerFunc(s.answer), ReadHeaderTimeout: time.Second}
	go func() { _ = s.Serve(socket) }() // it ends with Close
	return s, nil
}

func (s *shop) answer(w http.ResponseWriter, r *http.Request) {
	if s.isDown.Load() {
		http.Error(w, "the shop's database is down", http.StatusServiceUnavailable)
		return
	}
	defer s.busy.Add(-1)
	time.Sleep(time.Duration(s.busy.Add(1))*4*time.Millisecond + rand.N(8*time.Millisecond))
	if r.URL.Path == "/search" && rand.IntN(4) == 0 {
		w.Header().Set("Weir-Outcome", "added_to_cart")
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintln(w, `{"ok": true}`)
}
