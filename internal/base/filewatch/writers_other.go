//go:build !linux

package filewatch

// writers never finds a write in progress, since only Linux reports when a writer closes a file.
type writers struct{}

func (*writers) busy([]string) bool { return false }

func (*writers) close() {}
