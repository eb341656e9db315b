package envoy

import (
	"fmt"
	"unicode/utf8"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
)

// codec reads and writes the commonest messages without reflection, which took
// a sixth of the node's time. All others, faulty ones included, go to the usual codec.
type codec struct{ encoding.CodecV2 }

func (c codec) Unmarshal(data mem.BufferSlice, v any) error {
	if request, ok := v.(*rls.RateLimitRequest); ok && len(data) == 1 && data.Len() <= maxPlainSize {
		if readPlainRequest(string(data[0].ReadOnlyData()), request) {
			return nil
		}
	}
	err := c.CodecV2.Unmarshal(data, v)
	if _, isRequest := v.(*rls.RateLimitRequest); err != nil && isRequest {
		// Envoy passes on a header's bytes as they came, and admits a request whose check fails.
		const descriptors, entries, value = 2, 1, 2
		return c.CodecV2.Unmarshal(
			mem.BufferSlice{mem.SliceBuffer(escapeInvalid(data.Materialize(), descriptors, entries, value))},
			v,
		)
	}
	return err
}

// escapeInvalid percent-encodes the bytes that are not UTF-8, in the texts at that path of fields.
func escapeInvalid(message []byte, path ...protowire.Number) (escaped []byte) {
	for len(message) > 0 && len(path) == 0 {
		r, size := utf8.DecodeRune(message)
		if r == utf8.RuneError && size == 1 {
			escaped = fmt.Appendf(escaped, "%%%02X", message[0])
		} else {
			escaped = append(escaped, message[:size]...)
		}
		message = message[size:]
	}
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return append(escaped, message...)
		}
		if _, _, tagSize := protowire.ConsumeTag(message); number == path[0] && kind == protowire.BytesType {
			inner, _ := protowire.ConsumeBytes(message[tagSize:])
			escaped = appendMessage(escaped, number, escapeInvalid(inner, path[1:]...))
		} else {
			escaped = append(escaped, message[:size]...)
		}
		message = message[size:]
	}
	return escaped
}

func (c codec) Marshal(v any) (mem.BufferSlice, error) {
	if r, ok := v.(*rls.RateLimitResponse); ok && r.DynamicMetadata == nil && r.RawBody == nil {
		return mem.BufferSlice{
			mem.SliceBuffer(appendResponse(make([]byte, 0, 32*len(r.Statuses)+48*len(r.ResponseHeadersToAdd)), r)),
		}, nil
	}
	return c.CodecV2.Marshal(v)
}

const maxPlainSize = 4096

// cutField takes the field with that number from the front, if it is there and
// its length fits in one byte.
func cutField(message string, number byte) (field, rest string, ok bool) {
	if len(message) < 2 || message[0] != number<<3|byte(protowire.BytesType) || message[1] >= 0x80 ||
		len(message) < 2+int(message[1]) {
		return "", message, false
	}
	return message[2:][:message[1]], message[2:][message[1]:], true
}

// readPlainRequest reads a domain and descriptors that have nothing but entries.
func readPlainRequest(message string, request *rls.RateLimitRequest) bool {
	type oneEntry struct {
		descriptor common.RateLimitDescriptor
		entries    [1]*common.RateLimitDescriptor_Entry
		entry      common.RateLimitDescriptor_Entry
	}
	request.Domain, message, _ = cutField(message, 1)
	plain := utf8.ValidString(request.Domain)
	for plain && message != "" {
		var entries, entry string
		entries, message, plain = cutField(message, 2)
		d := new(oneEntry)
		request.Descriptors = append(request.Descriptors, &d.descriptor)
		d.descriptor.Entries = d.entries[:0]
		for e := &d.entry; plain && entries != ""; e = nil {
			if e == nil {
				e = new(common.RateLimitDescriptor_Entry)
			}
			entry, entries, plain = cutField(entries, 1)
			e.Key, entry, _ = cutField(entry, 1)
			e.Value, entry, _ = cutField(entry, 2)
			d.descriptor.Entries, plain = append(
				d.descriptor.Entries,
				e,
			), plain && entry == "" && utf8.ValidString(e.Key) &&
				utf8.ValidString(e.Value)
		}
	}
	return plain
}

// appendResponse writes the fields that this package sets, but for metadata and a body.
func appendResponse(b []byte, r *rls.RateLimitResponse) []byte {
	b = appendNumber(b, 1, uint64(r.OverallCode))
	for _, s := range r.Statuses {
		var statusSpace, partSpace [64]byte
		status := appendNumber(statusSpace[:0], 1, uint64(s.Code))
		if l := s.CurrentLimit; l != nil {
			limit := appendNumber(appendNumber(partSpace[:0], 1, uint64(l.RequestsPerUnit)), 2, uint64(l.Unit))
			status = appendMessage(status, 2, appendText(limit, 3, l.Name))
		}
		status = appendNumber(status, 3, uint64(s.LimitRemaining))
		if s.DurationUntilReset != nil {
			status = appendMessage(status, 4, appendNumber(partSpace[:0], 1, uint64(s.DurationUntilReset.Seconds)))
		}
		b = appendMessage(b, 2, status)
	}
	for _, h := range r.ResponseHeadersToAdd {
		var space [128]byte
		b = appendMessage(b, 3, appendText(appendText(space[:0], 1, h.Key), 2, h.Value))
	}
	return b
}

func appendNumber(b []byte, field protowire.Number, n uint64) []byte {
	if n == 0 {
		return b
	}
	return protowire.AppendVarint(protowire.AppendTag(b, field, protowire.VarintType), n)
}

func appendText(b []byte, field protowire.Number, text string) []byte {
	if text == "" {
		return b
	}
	return protowire.AppendString(protowire.AppendTag(b, field, protowire.BytesType), text)
}

func appendMessage(b []byte, field protowire.Number, message []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(b, field, protowire.BytesType), message)
}
