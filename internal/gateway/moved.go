package gateway

import "github.com/weirhq/weir/internal/api/gatewayapi"

// These types are defined in gatewayapi.
type (
	Status          = gatewayapi.Status
	RouteStatus     = gatewayapi.RouteStatus
	UpstreamStatus  = gatewayapi.UpstreamStatus
	Purge           = gatewayapi.Purge
	NewIDs          = gatewayapi.NewIDs
	Receipt         = gatewayapi.Receipt
	QueueStatus     = gatewayapi.QueueStatus
	DeadJob         = gatewayapi.DeadJob
	DeadPage        = gatewayapi.DeadPage
	DeadJobsRequest = gatewayapi.DeadJobsRequest
	DeadReceipt     = gatewayapi.DeadReceipt
)

// MaxJobs is defined in gatewayapi.
const MaxJobs = gatewayapi.MaxJobs

// ErrNoQueue is defined in gatewayapi.
var ErrNoQueue = gatewayapi.ErrNoQueue
