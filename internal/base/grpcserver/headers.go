package grpcserver

import (
	"encoding/base64"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const grpcContentType = "application/grpc"

// noLength is the content length of a request that declares none.
const noLength = -1

// requestHeaders decodes and checks one header block at a time.
type requestHeaders struct {
	decoder *hpack.Decoder
	// metadata has the fields that neither HTTP/2 nor gRPC reserves, with binary values decoded.
	metadata []hpack.HeaderField
	headerBlock
}

// headerBlock is what is known of the block that is being decoded.
type headerBlock struct {
	id         uint32
	endsStream bool
	// frames counts the block's frames, and size is its size as HTTP/2 counts it.
	frames, size int

	method, scheme, path, authority string
	contentType, encoding           string
	contentLength                   int64
	hosts                           int
	timeout                         time.Duration
	hasTimeout                      bool

	hasPseudo, hasRegular bool
	// isMalformed says that the block breaks a rule of HTTP/2, and fault that it breaks one of gRPC.
	isMalformed bool
	fault       *status.Status
}

// begin starts the block that f opens.
func (h *requestHeaders) begin(f *http2.HeadersFrame) {
	h.headerBlock = headerBlock{}
	h.id = f.StreamID
	h.endsStream = f.StreamEnded()
	h.contentLength = noLength
	h.isMalformed = f.HasPriority() && f.Priority.StreamDep == f.StreamID
	h.metadata = h.metadata[:0]
	h.decoder.SetEmitEnabled(true)
}

// decode takes the next part of the block. An error ends the connection.
func (h *requestHeaders) decode(fragment []byte, isLast bool) error {
	h.frames++
	if h.frames > maxHeaderFrames {
		return protocolError{http2.ErrCodeEnhanceYourCalm, "a request's headers take too many frames"}
	}
	_, err := h.decoder.Write(fragment)
	if err == nil && isLast {
		err = h.decoder.Close()
	}
	if err != nil {
		return protocolError{http2.ErrCodeCompression, err.Error()}
	}
	return nil
}

// add takes one decoded field.
func (h *requestHeaders) add(f hpack.HeaderField) {
	h.size += int(f.Size())
	if h.size > maxHeaderSize {
		// The rest of the block is still decoded, to keep the HPACK table right.
		h.decoder.SetEmitEnabled(false)
		return
	}
	if f.IsPseudo() {
		h.addPseudo(f)
		return
	}
	h.hasRegular = true
	switch f.Name {
	case "content-type":
		h.contentType = f.Value
	case "te":
		h.isMalformed = h.isMalformed || f.Value != "trailers"
	case "grpc-encoding":
		h.encoding = f.Value
	case "grpc-timeout":
		h.timeout, h.hasTimeout = parseTimeout(f.Value)
		if !h.hasTimeout {
			h.fault = status.Newf(codes.Internal, "malformed grpc-timeout: %.64q", f.Value)
		}
	case "content-length":
		length, err := strconv.ParseUint(f.Value, 10, 63)
		h.isMalformed = h.isMalformed || err != nil || h.contentLength != noLength
		h.contentLength = int64(length)
	case "host":
		h.hosts++
	case "connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		h.isMalformed = true
	default:
		h.addMetadata(f)
	}
}

func (h *requestHeaders) addPseudo(f hpack.HeaderField) {
	var field *string
	switch f.Name {
	case ":method":
		field = &h.method
	case ":scheme":
		field = &h.scheme
	case ":path":
		field = &h.path
	case ":authority":
		field = &h.authority
	}
	h.hasPseudo = true
	if field == nil || *field != "" || h.hasRegular {
		h.isMalformed = true
		return
	}
	*field = f.Value
}

func (h *requestHeaders) addMetadata(f hpack.HeaderField) {
	isValidName := httpguts.ValidHeaderFieldName(f.Name) && strings.ToLower(f.Name) == f.Name
	if !isValidName || !httpguts.ValidHeaderFieldValue(f.Value) {
		h.isMalformed = true
		return
	}
	if strings.HasSuffix(f.Name, "-bin") {
		value, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(f.Value, "="))
		if err != nil {
			h.fault = status.Newf(codes.Internal, "malformed binary metadata in %.64q: %v", f.Name, err)
		}
		f.Value = string(value)
	}
	h.metadata = append(h.metadata, f)
}

// isGRPC reports whether the content type is gRPC's, with or without a subtype or parameters.
func (h *requestHeaders) isGRPC() bool {
	rest, ok := strings.CutPrefix(h.contentType, grpcContentType)
	return ok && (rest == "" || rest[0] == '+' || rest[0] == ';')
}

// refusal returns the HTTP and gRPC statuses for headers that make no valid gRPC call. The second
// is nil if the headers are valid.
func (h *requestHeaders) refusal() (int, *status.Status) {
	switch {
	case h.fault != nil:
		return http.StatusBadRequest, h.fault
	case h.hosts > 1 || h.hosts == 0 && h.authority == "":
		return http.StatusBadRequest, status.New(codes.Internal, "a call must have one :authority or host header")
	case h.method != http.MethodPost:
		return http.StatusMethodNotAllowed, status.Newf(codes.Internal, "the method must be POST, not %.64q", h.method)
	case h.hasTimeout && h.timeout == 0:
		return http.StatusOK, status.New(codes.DeadlineExceeded, "context deadline exceeded")
	}
	return 0, nil
}

// parseTimeout parses a grpc-timeout header, which has up to eight digits and then a unit.
func parseTimeout(text string) (timeout time.Duration, ok bool) {
	const letters = "HMSmun"
	units := [len(letters)]time.Duration{
		time.Hour, time.Minute, time.Second, time.Millisecond, time.Microsecond, time.Nanosecond,
	}
	if len(text) < 2 || len(text) > 9 {
		return 0, false
	}
	letter := strings.IndexByte(letters, text[len(text)-1])
	count, err := strconv.ParseUint(text[:len(text)-1], 10, 32)
	if letter < 0 || err != nil {
		return 0, false
	}
	// The cap keeps a deadline from overflowing.
	unit := uint64(units[letter])
	return time.Duration(min(count, math.MaxInt64/2/unit) * unit), true
}
