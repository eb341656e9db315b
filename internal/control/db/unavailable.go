package db

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"modernc.org/sqlite"
	sqlitecodes "modernc.org/sqlite/lib"
)

// IsUnavailable reports whether err means that the database cannot be reached, is busy, or cannot
// be written for now. Only then may a retry succeed.
func IsUnavailable(err error) bool {
	if errors.As(err, new(*pgconn.ConnectError)) {
		return true
	}
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		// The codes mean a lost connection, a standby, an idle transaction that was ended, a
		// conflict between transactions, a lack of resources, a lock's timeout, a shutdown and an
		// I/O error.
		classes := []string{"08", "25006", "25P03", "40", "53", "55P03", "57", "58"}
		return slices.ContainsFunc(classes, func(class string) bool { return strings.HasPrefix(pgErr.Code, class) })
	}
	if sqliteErr, ok := errors.AsType[*sqlite.Error](err); ok {
		return slices.Contains([]int{
			sqlitecodes.SQLITE_BUSY,
			sqlitecodes.SQLITE_LOCKED,
			sqlitecodes.SQLITE_NOMEM,
			sqlitecodes.SQLITE_READONLY,
			sqlitecodes.SQLITE_INTERRUPT,
			sqlitecodes.SQLITE_IOERR,
			sqlitecodes.SQLITE_FULL,
			sqlitecodes.SQLITE_CANTOPEN,
			sqlitecodes.SQLITE_PROTOCOL,
		}, sqliteErr.Code()&0xff)
	}
	lost := []error{
		driver.ErrBadConn,
		sql.ErrConnDone,
		pgconn.ErrConnClosed,
		io.EOF,
		io.ErrUnexpectedEOF,
		context.DeadlineExceeded,
	}
	return errors.As(err, new(net.Error)) ||
		slices.ContainsFunc(lost, func(cause error) bool { return errors.Is(err, cause) })
}
