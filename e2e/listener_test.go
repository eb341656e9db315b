package e2e

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
)

// rawCaller writes requests to the decision listener by hand.
type rawCaller struct {
	*net.TCPConn
	t      *testing.T
	reader *bufio.Reader
}

func (n *node) rawCaller(patience time.Duration) rawCaller {
	socket := testenv.Must[net.Conn](n.t)(net.Dial("tcp", n.address("decisions")))
	n.t.Cleanup(func() { _ = socket.Close() })
	testenv.NoError(n.t, socket.SetDeadline(time.Now().Add(patience)))
	return rawCaller{socket.(*net.TCPConn), n.t, bufio.NewReader(socket)}
}

func (c rawCaller) receive() (status int, body string) {
	c.t.Helper()
	response, err := http.ReadResponse(c.reader, nil)
	testenv.NoError(c.t, err)
	defer response.Body.Close()
	return response.StatusCode, string(testenv.Must[[]byte](c.t)(io.ReadAll(response.Body)))
}

func TestACheckWhoseCallerLeavesStopsWaitingAndChargesNothing(t *testing.T) {
	t.Parallel()
	policy := testenv.File(t, "policy.yaml", "limits: [{name: calls, rate: 10/365day, algorithm: sliding_log}, {name: slot, concurrency: 1, hold: 9min}]")
	n := startNode(t, t.TempDir(), "--policy", policy)
	holder := n.check("{}")
	const body = `{"wait_ms": 600000}`
	for _, framed := range []string{
		fmt.Sprintf("Content-Length: %d\r\n\r\n%s", len(body), body),
		fmt.Sprintf("Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", len(body), body),
	} {
		c := n.rawCaller(time.Minute)
		fmt.Fprint(c, "POST /v1/check HTTP/1.1\r\nHost: localhost\r\n", framed)
		// The pause lets the check begin to wait, though it must end in either case.
		time.Sleep(100 * time.Millisecond)
		// To the node this is the same as a full close, and it lets the test see the check end.
		testenv.NoError(t, c.CloseWrite())
		if status, answer := c.receive(); status != http.StatusServiceUnavailable || !strings.Contains(answer, "the call ended before it was decided") {
			t.Errorf("got %d %s", status, answer)
		}
	}
	status, _ := n.send(http.MethodPost, wire.FinishPath, fmt.Sprintf(`{"ticket": %q}`, holder.Ticket))
	testenv.Equal(t, "freeing the permit", status, http.StatusOK)
	next := n.check(body)
	testenv.Prints(t, "true calls 8", next.Allowed, next.Limits[0].Name, next.Limits[0].Remaining)
}

// nginx sends such a subrequest if it is told to drop the body, and not to clear Content-Length.
func TestForwardAuthDoesNotWaitForABodyThatItDoesNotRead(t *testing.T) {
	t.Parallel()
	n := startNode(t, t.TempDir(), "--policy", testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 10/h}]"))
	// The node would wait 30 seconds for the body.
	c := n.rawCaller(25 * time.Second)
	fmt.Fprint(c, "GET /v1/auth/nginx HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nX-Forwarded-Uri: /\r\nContent-Length: 100\r\n\r\n")
	status, _ := c.receive()
	testenv.Equal(t, "the status", status, http.StatusOK)
}
