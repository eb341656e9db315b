package drill

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/faultproxy"
)

const startsWithin = 20 * time.Second

// redisServer keeps nothing on disk, and is reached through a gate.
type redisServer struct {
	program, address, dir string
	gate                  *faultproxy.Gate
	kill                  func()
}

func startRedis(ctx context.Context, program string) (r *redisServer, err error) {
	r = &redisServer{kill: func() {}}
	r.program, err = exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%w; install Redis, or name its program or Valkey's with --redis-server", err)
	}
	// The port is held until the gate has another.
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r.address = free.Addr().String()
	r.gate, err = faultproxy.To(r.address)
	_ = free.Close()
	if err != nil {
		return nil, err
	}
	r.dir, err = os.MkdirTemp("", "weir-drill-")
	if err == nil {
		err = r.launch(ctx)
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

func (r *redisServer) url() string { return "redis://" + r.gate.Address() }

// launch returns once this very process has the port.
func (r *redisServer) launch(ctx context.Context) error {
	host, port, _ := net.SplitHostPort(r.address)
	ctx, stop := context.WithCancel(ctx)
	cmd := exec.CommandContext(ctx, r.program, "--bind", host, "--port", port, "--save", "", "--dir", r.dir)
	output, err := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		stop()
		return err
	}
	r.kill = func() {
		stop()
		_ = cmd.Wait() // it was killed
	}
	defer time.AfterFunc(startsWithin, stop).Stop()
	last := "it printed nothing"
	for lines := bufio.NewScanner(output); lines.Scan(); {
		last = lines.Text()
		if strings.Contains(last, "Ready to accept connections") {
			go func() { _, _ = io.Copy(io.Discard, output) }()
			return nil
		}
	}
	return fmt.Errorf("%s did not start: %.200s", r.program, last)
}

func (r *redisServer) close() {
	r.kill()
	r.gate.Close()
	_ = os.Remove(r.dir) // it is empty, and in the system's temporary folder
}
