package httpserver

import (
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
)

// secureRig is a Server that requires a client certificate.
type secureRig struct {
	*Server
	address  string
	client   *tls.Config
	errorLog journal
}

func newSecureRig(t *testing.T) *secureRig {
	cert, key := testenv.Certificate(t)
	r := &secureRig{client: testenv.Must[*tls.Config](t)(tlsconfig.Client(cert, cert, key))}
	r.client.ServerName = "127.0.0.1"
	s := standard(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%s %s %q from %s", servedBy(r), r.Proto, r.TLS.NegotiatedProtocol, r.TLS.VerifiedChains[0][0].Subject.CommonName)
	}, &r.errorLog)
	s.TLSConfig = testenv.Must[*tls.Config](t)(tlsconfig.Server(cert, cert, key))
	r.Server = New(s)
	return r
}

func startSecureRig(t *testing.T) *secureRig {
	r := newSecureRig(t)
	r.address = runOnLoopback(t, r)
	return r
}

func (r *secureRig) dial(t *testing.T) *client {
	return newClient(t, testenv.Must[*tls.Conn](t)(tls.Dial("tcp", r.address, r.client)))
}

func (r *secureRig) awaitLog(t *testing.T, text string) {
	testenv.Eventually(t, "the log to say "+text, func() bool { return strings.Contains(r.errorLog.String(), text) })
}

func TestRequestsKeepTheirTLSStateThroughAHandOver(t *testing.T) {
	r := startSecureRig(t)
	for _, protocol := range []string{"", "http/1.1"} {
		r.client.NextProtos = strings.Fields(protocol)
		c := r.dial(t)
		state := fmt.Sprintf(" HTTP/1.1 %q from weir test", protocol)
		c.send(get + post + chunked + get)
		for _, servedBy := range []string{"direct", "direct", "net/http", "net/http"} {
			testenv.Equal(t, "the response", c.receive(), servedBy+state)
		}
	}
}

func TestTLSOutlivesTheDeadlinesThatInterruptARead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSecureRig(t)
		describe := r.handler
		r.handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r.Context().Done()
			time.Sleep(2 * headerTimeout)
			describe.ServeHTTP(w, r)
		})
		socket := runInMemory(t, r).dial(t).Conn
		c := newClient(t, tls.Client(socket, r.client))
		defer socket.Close()
		for range 2 {
			testenv.Equal(t, "a watched request", c.ask(get), `direct HTTP/1.1 "" from weir test`)
		}
		c.send(get[:9])
		time.Sleep(2 * patience)
		testenv.Equal(t, "a slow request", c.ask(get[9:]), `net/http HTTP/1.1 "" from weir test`)
	})
}

func TestHTTP2IsNegotiatedAndShutDown(t *testing.T) {
	r := startSecureRig(t)
	transport := &http.Transport{TLSClientConfig: r.client, ForceAttemptHTTP2: true}
	defer transport.CloseIdleConnections()
	response, err := (&http.Client{Transport: transport}).Get("https://" + r.address)
	testenv.NoError(t, err)
	defer response.Body.Close()
	testenv.Equal(t, "the response", string(testenv.Must[[]byte](t)(io.ReadAll(response.Body))), `net/http HTTP/2.0 "h2" from weir test`)
	testenv.NoError(t, r.Shutdown(t.Context()))
}

func TestAClientNeedsACertificateFromTheAuthority(t *testing.T) {
	r := startSecureRig(t)
	stranger := testenv.Must[tls.Certificate](t)(tls.LoadX509KeyPair(testenv.Certificate(t)))
	for reason, certificates := range map[string][]tls.Certificate{"didn't provide a certificate": nil, "unknown authority": {stranger}} {
		r.client.Certificates = certificates
		c := r.dial(t)
		_, _ = io.WriteString(c, get) // the server may have closed the connection
		if got := c.receive(); strings.Contains(got, "HTTP") {
			t.Errorf("got %s", got)
		}
		r.awaitLog(t, reason)
	}
}

func TestPlainHTTPOnTheTLSPortIsExplained(t *testing.T) {
	r := startSecureRig(t)
	c := newClient(t, testenv.Must[net.Conn](t)(net.Dial("tcp", r.address)))
	testenv.Equal(t, "the response", c.ask(get), "Client sent an HTTP request to an HTTPS server.\n, last")
	r.awaitLog(t, "client sent an HTTP request to an HTTPS server")
}

func TestTheHandshakeAndTheFirstRequestEachHaveTheHeaderTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSecureRig(t)
		n := runInMemory(t, r)
		stalled := n.dial(t)
		stalled.send("\x16\x03\x01")
		testenv.Equal(t, "a stalled handshake lasts", stalled.awaitClose(), headerTimeout)
		r.awaitLog(t, "TLS handshake error")

		late := tls.Client(n.dial(t).Conn, r.client)
		time.Sleep(headerTimeout - time.Second)
		testenv.NoError(t, late.Handshake())
		testenv.Equal(t, "a silent client lasts", newClient(t, late).awaitClose(), headerTimeout)
	})
}

// strictConn fails at the end of the stream, as OpenSSL does if the peer has not ended TLS before it.
type strictConn struct{ net.Conn }

func (c strictConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		return n, net.ErrClosed
	}
	return n, nil
}

func TestShutdownEndsTLSOnAnIdleConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newSecureRig(t)
		c := newClient(t, tls.Client(strictConn{runInMemory(t, r).dial(t).Conn}, r.client))
		c.ask(get)
		synctest.Wait()
		stopped := make(chan error)
		go func() { stopped <- r.Shutdown(t.Context()) }()
		_, err := c.reader.ReadByte()
		testenv.Equal(t, "the end", err, io.EOF)
		testenv.NoError(t, <-stopped)
	})
}
