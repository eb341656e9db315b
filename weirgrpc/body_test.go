package weirgrpc_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	pb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
)

func TestAMessageIsABodyThatCannotBeRead(t *testing.T) {
	for path, want := range map[string]codes.Code{"/grpc.health.v1.Health/Check": codes.InvalidArgument, "/login": codes.OK} {
		client, stop := serve("attributes: {user: {json: service}}\nlimits: [{name: a, match: {path: " + path + "}, per: user, rate: 1/h}]")
		if _, err := client.Check(t.Context(), &pb.HealthCheckRequest{}); status.Code(err) != want {
			t.Errorf("with a limit on %s: got %v, want %s", path, err, want)
		}
		stop()
	}
}
