package redisconn

import (
	"crypto/tls"
	"errors"
	"regexp"
	"strings"

	"github.com/redis/rueidis"
)

// wrappedPattern matches the text in which Redis 6.2 wraps an error from a command inside a script.
var wrappedPattern = regexp.MustCompile(`^Error running script .*: -?([A-Z]{3,}) `)

// ErrorCode returns the code at the start of an error reply from Redis, such as "OOM". It returns
// "" if err is not such a reply.
func ErrorCode(err error) string {
	refusal, ok := errors.AsType[*rueidis.RedisError](err)
	if !ok {
		return ""
	}
	return CodeOf(refusal.Error())
}

// CodeOf is like ErrorCode, but takes the text of an error reply.
func CodeOf(reply string) string {
	reply = strings.TrimPrefix(reply, "ERR ") // as the Redis client does
	if wrapped := wrappedPattern.FindStringSubmatch(reply); wrapped != nil {
		return wrapped[1]
	}
	code, _, _ := strings.Cut(reply, " ")
	return code
}

// IsTransient reports whether an error code means that Redis is temporarily unable to serve. In
// these states Redis refuses a script before the script's first write.
func IsTransient(code string) bool {
	switch code {
	case "LOADING", "READONLY", "OOM", "BUSY", "MISCONF", "NOREPLICAS", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN":
		return true
	}
	return false
}

// Misconfiguration returns an error to show to the operator if err is permanent, such as a wrong
// password or a bad certificate. It returns nil if waiting may fix err.
func Misconfiguration(err error) error {
	code := ErrorCode(err)
	switch {
	case code == "CROSSSLOT" || code == "MOVED":
		return errors.New("that Redis is sharded, as a Cluster or behind one endpoint; use redis+cluster://")
	case code != "" && !IsTransient(code) && !strings.Contains(err.Error(), "max number of clients"):
		return err
	case errors.Is(err, errHiddenSlots):
		return err
	case errors.As(err, new(*tls.CertificateVerificationError)), errors.As(err, new(tls.RecordHeaderError)):
		return err
	}
	return nil
}
