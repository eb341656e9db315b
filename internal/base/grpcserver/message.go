package grpcserver

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	_ "google.golang.org/grpc/encoding/gzip" // Clients may compress their requests.
	"google.golang.org/grpc/status"
)

// prefixSize is the size of what comes before each message: one byte that says whether the message
// is compressed, and four with its length.
const prefixSize = 5

// maxStatusSize is the most bytes of an error's text that are sent.
const maxStatusSize = 4096

// These texts are grpc-go's, which its users know and search their logs for.
const (
	textTooLarge        = "grpc: received message larger than max (%d vs. %d)"
	textUnpacksTooLarge = "grpc: received message after decompression larger than max %d"
	textUnknownEncoding = "grpc: Decompressor is not installed for grpc-encoding %.64q"
)

// messageSize returns the size of the message that input begins with, including its prefix, or 0 if
// the prefix is incomplete. It fails if the message is larger than limit.
func messageSize(input []byte, limit int) (int, *status.Status) {
	if len(input) < prefixSize {
		return 0, nil
	}
	size := binary.BigEndian.Uint32(input[1:])
	if uint64(size) > uint64(limit) {
		return 0, status.Newf(codes.ResourceExhausted, textTooLarge, size, limit)
	}
	return prefixSize + int(size), nil
}

// unpack returns the content of a complete message with its prefix. The result may share the
// message's memory. compressor is nil if the call declared no encoding.
func unpack(message []byte, compressor encoding.Compressor, limit int) ([]byte, *status.Status) {
	switch {
	case message[0] == 0:
		return message[prefixSize:], nil
	case message[0] != 1:
		return nil, status.Newf(codes.Internal, "the message has the unknown format %d", message[0])
	case compressor == nil:
		return nil, status.New(codes.Internal, "the message is compressed, but the call has no grpc-encoding")
	}
	var content []byte
	reader, err := compressor.Decompress(bytes.NewReader(message[prefixSize:]))
	if err == nil {
		content, err = io.ReadAll(io.LimitReader(reader, int64(limit)+1))
	}
	if closer, ok := reader.(io.Closer); ok {
		_ = closer.Close() // this only returns the reader to its pool
	}
	switch {
	case err != nil:
		return nil, status.Newf(codes.Internal, "the message cannot be decompressed: %v", err)
	case len(content) > limit:
		return nil, status.Newf(codes.ResourceExhausted, textUnpacksTooLarge, limit)
	}
	return content, nil
}

// appendMessage appends an uncompressed message with its prefix.
func appendMessage(b, content []byte) []byte {
	return append(binary.BigEndian.AppendUint32(append(b, 0), uint32(len(content))), content...)
}

// encodeStatusText returns an error's text as the value of grpc-message, in which all but printable
// ASCII is percent-encoded. So is a space at either end, which HTTP/2 forbids.
func encodeStatusText(text string) string {
	var encoded []byte
	text = strings.ToValidUTF8(text[:min(len(text), maxStatusSize)], "\uFFFD")
	for i, c := range []byte(text) {
		if c < ' ' || c > '~' || c == '%' || c == ' ' && (i == 0 || i == len(text)-1) {
			encoded = fmt.Appendf(encoded, "%%%02X", c)
		} else {
			encoded = append(encoded, c)
		}
	}
	return string(encoded)
}
