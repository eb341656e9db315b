package envoy

import (
	"encoding/json"
	"os"
	"testing"

	bootstrap "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ratelimit/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	_ "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// No Envoy is started, so its example is held to Envoy's own schema and rules.
func TestExampleConfigFitsEnvoysSchema(t *testing.T) {
	r := rig{T: t}
	source, err := os.ReadFile("../../../examples/envoy/envoy.yaml")
	r.must(err)
	var tree any
	r.must(yaml.Unmarshal(source, &tree))
	source, err = json.Marshal(tree)
	r.must(err)
	var config bootstrap.Bootstrap
	r.must(protojson.Unmarshal(source, &config))
	r.must(protorange.Range(config.ProtoReflect(), func(path protopath.Values) error {
		if message, ok := path.Index(-1).Value.Interface().(protoreflect.Message); ok {
			if checked, ok := message.Interface().(interface{ Validate() error }); ok {
				return checked.Validate()
			}
		}
		return nil
	}))
}
