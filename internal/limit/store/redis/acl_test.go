package redis

import (
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/storetest"
	"github.com/weirhq/weir/internal/testenv"
)

// aclRules are those that docs/operations/stores.md gives.
const aclRules = "~weir:* +hello +ping +select +info +scan +dbsize +eval +evalsha +time +pexpire +unlink +@hash +@list +@sortedset"

func TestTLSAndACLUser(t *testing.T) {
	cert, key := testenv.Certificate(t)
	server := testenv.StartRedis(t, append(strings.Fields("--user limiter on >p@ss "+aclRules),
		"--requirepass", "other", "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert)...)
	files := "?ca=" + cert + "&cert=" + cert + "&key=" + key
	storetest.Run(t, func(t *testing.T, clock func() int64) store.Store {
		if strings.Contains(t.Name(), "ExactFractions") || strings.Contains(t.Name(), "FullLog") {
			t.Skip("slow, and uses no command that the others do not")
		}
		return open(t, Options{URL: "rediss://limiter:p%40ss@" + server.Address + "/2" + files, Clock: clock})
	})

	// On a busy machine, loading these takes longer than a handshake may.
	_, _ = x509.SystemCertPool()
	for url, want := range map[string]string{
		"rediss://limiter:wrong-secret@" + server.Address + files: "WRONGPASS",
		"rediss://limiter:wrong-secret@" + server.Address:         "certificate",
		"redis://:wrong-secret@127.0.0.1:1?ca=x":                  "needs rediss://",
		"redis://:wrong-secret@127.0.0.1:1?pool=3":                `unknown option "pool"`,
		"redis://:wrong-secret@127.0.0.1:1/zero":                  "database number",
		"redis://:wrong-secret%@127.0.0.1:1":                      "percent-encode",
	} {
		if _, err := Open(Options{URL: url}); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "wrong-secret") {
			t.Errorf("%s: %v, want %q", url, err, want)
		}
	}
}

// openAsUser fails the test if a server refuses the user any command.
func openAsUser(t *testing.T, d *testenv.Deployment, moreRules string) *Store {
	for _, server := range d.Primaries {
		server.Do(t, strings.Fields("ACL SETUSER limiter on >pass "+aclRules+" "+moreRules)...)
		t.Cleanup(func() {
			if stats := server.Text(t, "INFO", "errorstats"); strings.Contains(stats, "NOPERM") {
				t.Errorf("refused: %v", server.Do(t, "ACL", "LOG"))
			}
		})
	}
	return open(t, Options{URL: strings.Replace(d.URL, "://", "://limiter:pass@", 1)})
}

func TestACLUserUnderSentinel(t *testing.T) {
	t.Parallel()
	if s := openAsUser(t, testenv.StartSentinel(t), "+role"); !admits(t, s, step(algorithm.TokenBucket, 1, time.Hour, 0)) {
		t.Error("the first request was denied")
	}
}

func TestACLUserFollowsASlotThatIsMoving(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	s := openAsUser(t, cluster, "+asking +cluster|slots +cluster|shards")
	from, to := cluster.Primaries[0], cluster.Primaries[1]
	for shard := range shardCount / 3 {
		number, _ := from.Do(t, "CLUSTER", "KEYSLOT", tags[3*shard:][:3]).AsInt64()
		to.Do(t, "CLUSTER", "SETSLOT", fmt.Sprint(number), "IMPORTING", from.ID(t))
		from.Do(t, "CLUSTER", "SETSLOT", fmt.Sprint(number), "MIGRATING", to.ID(t))
	}
	for key := range 20 {
		if !admits(t, s, step(algorithm.TokenBucket, 1, time.Hour, key)) || admits(t, s, step(algorithm.TokenBucket, 1, time.Hour, key)) {
			t.Errorf("key %d does not admit exactly one", key)
		}
	}
	if !strings.Contains(to.Text(t, "INFO", "commandstats"), "cmdstat_asking") {
		t.Error("no call was redirected")
	}
}

func TestAClusterThatHidesItsSlotsIsRefused(t *testing.T) {
	t.Parallel()
	seed := testenv.StartRedis(t, "--cluster-enabled", "yes", "--cluster-port", strings.Split(testenv.FreeAddress(t), ":")[1])
	seed.Do(t, strings.Fields("ACL SETUSER limiter on >pass "+aclRules)...)
	if _, err := Open(Options{URL: "redis+cluster://limiter:pass@" + seed.Address, Timeout: time.Minute}); err == nil || !strings.Contains(err.Error(), "CLUSTER SLOTS") {
		t.Errorf("got %v", err)
	}
}
