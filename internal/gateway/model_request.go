package gateway

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// promptTime is how long a client has to send its body.
const promptTime = 2 * time.Minute

// isUnmetered is never true of a call that a provider could take for one that is metered, or of a WebSocket, which can carry those.
func (x *exchange) isUnmetered() bool {
	mayBeMetered := strings.ContainsAny(x.path, `%;\`) ||
		llm.APIOf(strings.ToLower(policy.NormalPath(x.path))) != llm.Unknown
	isCall := mayBeMetered && strings.EqualFold(x.in.Method, http.MethodPost) || x.in.Header["Upgrade"] != nil
	return !isCall && x.route.LLM.Unmetered.First(x.target()) >= 0
}

func (m *modelCall) read() error {
	settings := m.route.LLM
	api := llm.APIOf(m.path)
	if api == llm.Unknown || m.in.Method != http.MethodPost {
		return httperr.Problem{
			Status: http.StatusNotFound,
			Code:   "unmetered_endpoint",
			Detail: "This gateway cannot meter this endpoint, and its route does not list it as unmetered.",
		}
	}
	body, err := m.readBody()
	if err != nil {
		return err
	}
	m.request, err = m.route.tokenizer.Parse(api, body, settings.MediaTokens)
	if err != nil {
		return err
	}
	m.request.Model = cmp.Or(llm.Deployment(m.route.origin.basePath+m.path), m.request.Model)
	if !llm.IsModel(m.request.Model) {
		return httperr.Problem{Status: http.StatusBadRequest, Param: "model", Detail: "model must be given."}
	}
	if _, isListed := settings.Models.Find(m.request.Model); !isListed && settings.Models != nil {
		return httperr.Problem{
			Status: http.StatusForbidden,
			Code:   "model_not_allowed",
			Param:  "model",
			Detail: fmt.Sprintf("The model %q is not offered here.", m.request.Model),
		}
	} else if m.request.NamesOthers && settings.Models != nil {
		return refusedOthers("model_not_allowed")
	}
	m.request.LacksUsage = m.request.LacksUsage && settings.AsksForUsage
	var changed bool
	m.call.Attributes, changed, err = m.extractor.ReadJSON(m.call.Attributes, m.in, body)
	if err != nil || !changed {
		return err
	}
	return m.identify()
}

func (m *modelCall) readBody() (body []byte, err error) {
	if coding := m.in.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		return nil, httperr.Problem{Status: http.StatusUnsupportedMediaType, Detail: "The body must not be compressed."}
	}
	most := m.route.LLM.MaxBody
	connection := http.NewResponseController(m.w)
	switch size := m.in.ContentLength; {
	case size > most:
		err = &http.MaxBytesError{}
	case size >= 0 && size <= smallBody:
		body = make([]byte, size)
		_, err = io.ReadFull(m.in.Body, body)
		if err == nil {
			err = m.prompt.add(size, maxIntake+smallIntake)
		}
	default:
		_ = connection.SetReadDeadline(time.Now().Add(promptTime)) // both protocols have one
		m.prompt.Reader = m.in.Body
		body, err = io.ReadAll(http.MaxBytesReader(m.w, io.NopCloser(&m.prompt), most))
	}
	switch {
	case errors.As(err, new(*http.MaxBytesError)):
		return nil, httperr.Problem{
			Status: http.StatusRequestEntityTooLarge,
			Code:   "request_too_large",
			Detail: fmt.Sprintf("The body may have at most %d bytes.", most),
		}
	case errors.Is(err, errIntakeFull):
		return nil, httperr.Problem{
			Status:     http.StatusServiceUnavailable,
			Code:       "overloaded",
			Detail:     "Too many large requests are waiting for their answers. Try again.",
			RetryAfter: time.Second,
		}
	case err != nil:
		return nil, httperr.Problem{Status: http.StatusBadRequest, Detail: "The body could not be read."}
	}
	_ = connection.SetReadDeadline(time.Time{})
	return body, nil
}

// outbound has no body yet.
func (m *modelCall) outbound(to *upstream) *http.Request {
	out := &http.Request{Method: http.MethodPost, URL: new(*m.in.URL), Host: m.in.Host, Header: m.in.Header.Clone()}
	httpcache.DropHopByHop(out.Header)
	m.hideCaller(out, to)
	delete(out.Header, "Expect")
	acceptReadable(out.Header, !m.request.Stream)
	return out.WithContext(m.in.Context()) // for its trace, since the call has a life of its own
}

// acceptReadable asks for an answer that the gateway can read too.
func acceptReadable(header http.Header, mayCompress bool) {
	coding := "identity"
	if mayCompress && acceptsGzip(header) {
		coding = "gzip"
	}
	header["Accept-Encoding"] = []string{coding}
}

// acceptsGzip reports whether Accept-Encoding gives gzip a weight above 0, by name or else by *.
func acceptsGzip(header http.Header) (accepts bool) {
	for item := range strings.SplitSeq(strings.ToLower(strings.Join(header["Accept-Encoding"], ",")), ",") {
		coding, parameter, hasWeight := strings.Cut(item, ";")
		weight, _ := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64) // a faulty one is 0
		switch strings.TrimSpace(coding) {
		case "gzip":
			return !hasWeight || weight > 0
		case "*":
			accepts = !hasWeight || weight > 0
		}
	}
	return accepts
}
