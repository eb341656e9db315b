//go:build !unix

package redis

import (
	"errors"
	"net"
)

// idleCheck fails on this system, which therefore sends every call through the Redis client.
func idleCheck(net.Conn) (isOpen func() bool, err error) { return nil, errors.ErrUnsupported }
