//go:build !linux

package filewatch

// writers knows of none, since only Linux tells when a writer closes a file.
type writers struct{}

func (*writers) busy([]string) bool { return false }

func (*writers) close() {}
