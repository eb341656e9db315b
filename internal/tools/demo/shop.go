package demo

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

// shop is the toy backend. Its latency grows with the number of requests in flight.
type shop struct {
	*http.Server
	url      string
	isDown   atomic.Bool
	inFlight atomic.Int64
}

func openShop() (*shop, error) {
	socket, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &shop{url: "http://" + socket.Addr().String()}
	s.Server = &http.Server{Handler: http.HandlerFunc(s.handle), ReadHeaderTimeout: time.Second}
	go func() { _ = s.Serve(socket) }() // Serve returns when the shop is closed.
	return s, nil
}

func (s *shop) handle(w http.ResponseWriter, r *http.Request) {
	if s.isDown.Load() {
		http.Error(w, "the shop's database is down", http.StatusServiceUnavailable)
		return
	}
	inFlight := s.inFlight.Add(1)
	defer s.inFlight.Add(-1)
	time.Sleep(time.Duration(inFlight)*4*time.Millisecond + rand.N(8*time.Millisecond))
	if r.URL.Path == "/search" && rand.IntN(4) == 0 {
		w.Header().Set("Weir-Outcome", "added_to_cart")
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintln(w, `{"ok": true}`)
}
