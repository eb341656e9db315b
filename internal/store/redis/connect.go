package redis

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/tlsfiles"
)

// stuckAfter is when a silent connection is given up and dialled anew.
const stuckAfter = 3 * time.Second

func connect(address string) (rueidis.Client, error) {
	option, err := parseURL(address)
	if err != nil {
		return nil, fmt.Errorf("store URL: %w", err)
	}
	option.ForceSingleClient = true
	option.DisableCache = true
	// A charge whose outcome is unknown must never be sent again.
	option.DisableRetry = true
	option.AlwaysPipelining = true
	option.PipelineMultiplex = -1 // one connection
	option.ConnWriteTimeout = stuckAfter
	option.Dialer.Timeout = stuckAfter
	option.ClientSetInfo = rueidis.DisableClientSetInfo
	client, err := rueidis.NewClient(option)
	if err != nil {
		if client != nil {
			client.Close()
		}
		return nil, fmt.Errorf("connect to Redis at %s: %w", option.InitAddress[0], err)
	}
	return client, nil
}

// parseURL never quotes the URL, which may hold a password.
func parseURL(address string) (option rueidis.ClientOption, err error) {
	u, err := url.Parse(address)
	if err != nil {
		return option, errors.New("it is malformed; percent-encode any special characters in the password")
	}
	if _, err := strconv.ParseUint(strings.Trim(u.Path, "/"), 10, 16); err != nil && len(u.Path) > 1 && u.Scheme != "unix" {
		return option, errors.New("its path must be a database number, as in redis://localhost:6379/0")
	}
	query := u.Query()
	for name := range query {
		if name != "ca" && name != "cert" && name != "key" {
			return option, fmt.Errorf("unknown option %q; the options are ca, cert and key", name)
		}
		if u.Scheme != "rediss" {
			return option, fmt.Errorf("option %q needs rediss://", name)
		}
	}
	u.RawQuery = ""
	if option, err = rueidis.ParseURL(u.String()); err != nil || option.TLSConfig == nil {
		return option, err
	}
	option.TLSConfig, err = tlsfiles.Client(query.Get("ca"), query.Get("cert"), query.Get("key"))
	if err == nil {
		option.TLSConfig.ServerName = u.Hostname()
	}
	return option, err
}
