//go:build unix

package redis

import (
	"errors"
	"net"
	"syscall"
)

// idleCheck returns a function that reports, without blocking, whether an idle connection is still
// open and has no data. A charge that is written to a closed connection may or may not have been
// applied, so it could not be sent again.
func idleCheck(socket net.Conn) (isOpen func() bool, err error) {
	file, ok := socket.(syscall.Conn)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	var unexpected [1]byte
	var readErr error
	read := func(descriptor uintptr) { _, readErr = syscall.Read(int(descriptor), unexpected[:]) }
	return func() bool { return raw.Control(read) == nil && errors.Is(readErr, syscall.EAGAIN) }, nil
}
