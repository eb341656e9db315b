package cache_test

import (
	"strconv"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestADeleteThatRedisLosesIsMadeAgain(t *testing.T) {
	t.Parallel()
	const keys = 20
	for _, name := range []string{"delete", "clear", "delete on a Cluster"} {
		t.Run(name, func(t *testing.T) {
			var url string
			var server *testenv.Redis
			if name == "delete on a Cluster" {
				d := testenv.StartCluster(t, false)
				url, server = d.URL, d.Primaries[0]
			} else {
				server = testenv.StartRedis(t)
				url = server.URL()
			}
			o := &origin{}
			writer := o.fleet(t, url, 1)[0]
			for i := range keys {
				o.values.Store(strconv.Itoa(i), "old")
				writer.get(strconv.Itoa(i))
			}
			server.Do(t, "SAVE")
			for i := range keys {
				o.values.Store(strconv.Itoa(i), "new")
				if name != "clear" {
					testenv.Equal(t, "deleting", writer.Delete(t.Context(), strconv.Itoa(i)), nil)
				}
			}
			if name == "clear" {
				testenv.Equal(t, "clearing", writer.Clear(t.Context()), nil)
			}
			server.Restart(t)
			testenv.Eventually(t, "Redis to serve", func() bool {
				return name != "delete on a Cluster" || strings.Contains(server.Text(t, "CLUSTER", "INFO"), "cluster_state:ok")
			})

			reader := o.fleet(t, url, 1)[0]
			for i := range keys {
				reader.await(strconv.Itoa(i), "new")
			}
		})
	}
}
