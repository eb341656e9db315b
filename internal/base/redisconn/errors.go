package redisconn

import (
	"crypto/tls"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/redis/rueidis"
)

// wrappedPattern is how Redis 6.2 passes on the refusal of a command in a script.
var wrappedPattern = regexp.MustCompile(`^Error running script .*: -?([A-Z]{3,}) `)

// CodeOf is the first word of an error from Redis, or empty for any other.
func CodeOf(err error) string {
	refusal, ok := errors.AsType[*rueidis.RedisError](err)
	if !ok {
		return ""
	}
	if wrapped := wrappedPattern.FindStringSubmatch(refusal.Error()); wrapped != nil {
		return wrapped[1]
	}
	code, _, _ := strings.Cut(refusal.Error(), " ")
	return code
}

// IsPassing has the states in which Redis refuses a script before its first write.
func IsPassing(code string) bool {
	return slices.Contains(
		[]string{
			"LOADING",
			"READONLY",
			"OOM",
			"BUSY",
			"MISCONF",
			"NOREPLICAS",
			"MASTERDOWN",
			"CLUSTERDOWN",
			"TRYAGAIN",
		},
		code,
	)
}

// Misconfiguration gives the errors that waiting will not mend, and nil for others.
func Misconfiguration(err error) error {
	code := CodeOf(err)
	switch {
	case code == "CROSSSLOT" || code == "MOVED":
		return errors.New("that Redis is sharded, as a Cluster or behind one endpoint; use redis+cluster://")
	case code != "" && !IsPassing(code) && !strings.Contains(err.Error(), "max number of clients"),
		errors.Is(err, errHiddenSlots), errors.As(err, new(*tls.CertificateVerificationError)), errors.As(err, new(tls.RecordHeaderError)):
		return err
	}
	return nil
}
