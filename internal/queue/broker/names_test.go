package broker

import (
	"slices"
	"testing"
)

func TestACatalogFindsExactlyItsOwnQueues(t *testing.T) {
	streams := map[string]bool{"unrelated-jobs": true}
	create := func(namespace, name string) {
		streams[Prefix(namespace, name)+"-jobs"] = true
		for table := range Tables {
			streams[Prefix(namespace, name)+"-"+table.String()] = true
		}
	}
	want := []string{"route.a-b", "route.a.b", "route.a_b", "route.orders", "route.v1.new_orders-EU"}
	for _, name := range want {
		create("my.shop", name)
	}
	create("my-shop", "route.of-another-namespace")
	create("my.shop", "route-of-a-go-program")
	create("my.shop", "route.half-deleted")
	delete(streams, Prefix("my.shop", "route.half-deleted")+"-dead")

	got := new(Catalog).Queues("my.shop", "route.", streams)
	slices.Sort(got)
	if !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
