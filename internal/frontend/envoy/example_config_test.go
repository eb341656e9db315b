package envoy

import (
	"encoding/json"
	"os"
	"regexp"
	"testing"

	bootstrap "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	route "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ratelimit/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// The example is held to Envoy's own schema and rules. The end-to-end tests also run it in Envoy.
func TestExampleConfigFitsEnvoysSchema(t *testing.T) {
	r := rig{T: t}
	source, err := os.ReadFile("../../../examples/envoy/envoy.yaml")
	r.must(err)
	r.fitsSchema(source, &bootstrap.Bootstrap{})
	page, err := os.ReadFile("../../../docs/frontends/envoy.md")
	r.must(err)
	r.fitsSchema(regexp.MustCompile("(?s)```yaml\n(typed_per.*?)```").FindSubmatch(page)[1], &route.VirtualHost{})
}

func (r rig) fitsSchema(source []byte, config proto.Message) {
	var tree map[string]any
	r.must(yaml.Unmarshal(source, &tree))
	if _, isHost := config.(*route.VirtualHost); isHost {
		tree["name"], tree["domains"] = "backend", []string{"*"}
	}
	source, err := json.Marshal(tree)
	r.must(err)
	r.must(protojson.Unmarshal(source, config))
	r.must(protorange.Range(config.ProtoReflect(), func(path protopath.Values) error {
		if message, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			if checked, ok := message.Interface().(interface{ Validate() error }); ok {
				return checked.Validate()
			}
		}
		return nil
	}))
}
