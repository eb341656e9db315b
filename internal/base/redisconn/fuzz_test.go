package redisconn

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"testing"
)

func FuzzURL(f *testing.F) {
	f.Add("redis+sentinel", "a,[::1]:26379/main/2?sentinel_user=u")
	f.Add("rediss+cluster", "a:1,b")
	f.Add("unix", "/run/redis.sock")
	f.Fuzz(func(t *testing.T, scheme, rest string) {
		if query, _ := url.QueryUnescape(rest); regexp.MustCompile(`(ca|cert|key)=|hush|://`).MatchString(scheme + query + rest) {
			t.Skip("it names a file, or has the password")
		}
		option, _, err := ParseURL(scheme + "://user:hush@" + rest)
		if err == nil && len(option.InitAddress) == 0 || strings.Contains(fmt.Sprint(err), "hush") {
			t.Fatalf("got %v, %v", option.InitAddress, err)
		}
	})
}
