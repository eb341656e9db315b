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

const redisStartTimeout = 20 * time.Second

// redisServer is a Redis process that saves nothing to disk. Nodes reach it through a proxy, which
// can simulate a partition.
type redisServer struct {
	program, address, dir string
	proxy                 *faultproxy.Proxy
	kill                  func()
}

func startRedis(ctx context.Context, program string) (r *redisServer, err error) {
	r = &redisServer{kill: func() {}}
	r.program, err = exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%w; install Redis, or name its program or Valkey's with --redis-server", err)
	}
	// Hold the port for Redis until the proxy is listening, so that the proxy cannot take it.
	free, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r.address = free.Addr().String()
	r.proxy, err = faultproxy.Start(r.address)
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

func (r *redisServer) url() string { return "redis://" + r.proxy.Address() }

// launch starts the process, and waits for its log to say that it is ready. Probing the port
// instead could reach some other process.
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
		_ = cmd.Wait() // The error only says that the process was killed.
	}
	timeout := time.AfterFunc(redisStartTimeout, stop)
	defer timeout.Stop()
	last := "it printed nothing"
	lines := bufio.NewScanner(output)
	for lines.Scan() {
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
	r.proxy.Close()
	_ = os.Remove(r.dir) // At worst, an empty temporary folder is left behind.
}
