package broker

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"testing"
)

func FuzzAddress(f *testing.F) {
	f.Add("a:4222,nats://[::1]?tls=true&replicas=3")
	f.Fuzz(func(t *testing.T, rest string) {
		if query, _ := url.QueryUnescape(rest); regexp.MustCompile(`(ca|cert|key)=|hush`).MatchString(query + rest) {
			t.Skip("it names a file, or has the password")
		}
		a, err := ParseAddress("nats://user:hush@"+rest, "nats", "4222")
		if err == nil && len(a.Hosts) == 0 || strings.Contains(fmt.Sprint(err), "hush") {
			t.Fatalf("got %+v, %v", a, err)
		}
	})
}
