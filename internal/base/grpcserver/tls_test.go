package grpcserver

import (
	"crypto/tls"
	"io"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
)

// tlsPair has a server's settings, and those of a client that the server accepts.
type tlsPair struct{ server, client *tls.Config }

func serverTLS(t *testing.T, needsCertificate bool) tlsPair {
	cert, key := testenv.Certificate(t)
	must := testenv.Must[*tls.Config](t)
	if needsCertificate {
		return tlsPair{must(tlsconfig.Server(cert, cert, key)), must(tlsconfig.Client(cert, cert, key))}
	}
	return tlsPair{must(tlsconfig.Server("", cert, key)), must(tlsconfig.Client(cert, "", ""))}
}

func withTLS(config *tls.Config) grpc.DialOption {
	return grpc.WithTransportCredentials(credentials.NewTLS(config))
}

func TestTLSNeedsHTTP2AndWhatItAllows(t *testing.T) {
	pair := serverTLS(t, false)
	pair.server.MinVersion = tls.VersionTLS10
	address := newRig(t, Options{TLS: pair.server}).listen()
	testenv.Equal(t, "the protocols in the caller's settings", len(pair.server.NextProtos), 0)
	testenv.Equal(t, "a call", echo(t.Context(), dial(t, address, withTLS(pair.client)), batchPath, pattern(200_000)), nil)
	testenv.Equal(t, "a call without TLS", status.Code(echo(t.Context(), dial(t, address), batchPath, nil)), codes.Unavailable)

	h2 := []string{"h2"}
	for name, c := range map[string]struct {
		config   *tls.Config
		isServed bool
	}{
		"TLS 1.3":           {&tls.Config{NextProtos: []string{"http/1.1", "h2"}, MinVersion: tls.VersionTLS13}, true},
		"TLS 1.2":           {&tls.Config{NextProtos: h2, MaxVersion: tls.VersionTLS12}, true},
		"TLS 1.1":           {&tls.Config{NextProtos: h2, MinVersion: tls.VersionTLS10, MaxVersion: tls.VersionTLS11}, false},
		"a cipher with CBC": {&tls.Config{NextProtos: h2, MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA}}, false},
		"no ALPN":           {&tls.Config{}, false},
		"only HTTP/1.1":     {&tls.Config{NextProtos: []string{"http/1.1"}}, false},
	} {
		c.config.RootCAs = pair.client.RootCAs
		socket, err := tls.Dial("tcp", address, c.config)
		if err == nil {
			_, err = io.ReadFull(socket, make([]byte, 9))
			_ = socket.Close()
		}
		testenv.Equal(t, name+" gets the server's settings", err == nil, c.isServed)
	}
}

func TestClientCertificates(t *testing.T) {
	pair := serverTLS(t, true)
	r := newRig(t, Options{TLS: pair.server})
	address := r.listen()
	stranger := serverTLS(t, true).client.Certificates
	for name, config := range map[string]*tls.Config{
		"no certificate":      {RootCAs: pair.client.RootCAs},
		"another authority's": {RootCAs: pair.client.RootCAs, Certificates: stranger},
	} {
		testenv.Equal(t, name, status.Code(echo(t.Context(), dial(t, address, withTLS(config)), batchPath, nil)), codes.Unavailable)
	}
	testenv.Equal(t, "the calls that were handled", r.handled.Load(), 0)
	testenv.Equal(t, "the right certificate", echo(t.Context(), dial(t, address, withTLS(pair.client)), batchPath, nil), nil)
}
