package admin

import (
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
)

// routes returns every route. Each is also described in httpapi's openapi.yaml.
func (a *API) routes() []route { return append(a.planeRoutes(), a.nodeRoutes()...) }

// planeRoutes returns the routes that need a control plane.
func (a *API) planeRoutes() []route {
	p := a.Plane
	return []route{
		{"GET /v1/policy", control.Viewer, a.enforced},
		{"GET /v1/policy/status", control.Viewer, a.status},
		{"POST /v1/policy/diff", control.Viewer, a.diff},
		{"POST /v1/policy/validate", control.Viewer, a.validate},
		{"GET /v1/policy/versions", control.Viewer, a.history},
		{"GET /v1/policy/versions/{version}", control.Viewer, a.show},
		{"POST /v1/policy/versions", control.Editor, proposal(a, p.Propose)},
		{"POST /v1/policy/versions/{version}/approve", control.Approver, changeByID(a, "version", p.Approve)},
		{"POST /v1/policy/versions/{version}/reject", control.Approver, changeByID(a, "version", p.Reject)},
		{"POST /v1/policy/versions/{version}/promote", control.Editor, changeByID(a, "version", p.Promote)},
		{"POST /v1/policy/apply", control.Admin, proposal(a, p.Apply)},
		{"GET /v1/policy/rollback", control.Viewer, a.previewRollback},
		{"POST /v1/policy/rollback", control.Editor, change(a, p.Rollback)},

		{"GET /v1/exemptions", control.Viewer, a.exemptions},
		{"POST /v1/exemptions", control.Editor, change(a, p.Exempt)},
		{"POST /v1/exemptions/{id}/approve", control.Approver, changeByID(a, "id", p.ApproveExemption)},
		{"POST /v1/exemptions/{id}/reject", control.Approver, changeByID(a, "id", p.RejectExemption)},
		{"POST /v1/exemptions/{id}/revoke", control.Editor, changeByID(a, "id", p.RevokeExemption)},

		{"GET /v1/tables", control.Viewer, a.tables},
		{"GET /v1/tables/{table}/rows", control.Viewer, a.rows},
		{"POST /v1/tables/{table}/find", control.Viewer, a.findRow},
		{"POST /v1/tables/{table}/rows", control.Editor, a.editTable},
		{"POST /v1/tables/{table}/import", control.Editor, a.importTable},

		{"GET /v1/forces", control.Viewer, a.forces},
		{"POST /v1/forces", control.Editor, change(a, a.force)},

		{"GET /v1/tokens", control.Admin, a.tokens},
		{"POST /v1/tokens", control.Admin, change(a, a.createToken)},
		{"DELETE /v1/tokens/{name}", control.Admin, a.revokeToken},

		{"GET /v1/usage", control.Viewer, a.usage},
		{"GET /v1/audit", control.Viewer, a.audit},
		{"GET /v1/backup", control.Admin, a.backup},

		{"POST " + fleet.WatchPath, control.Node, a.watch},
		{"POST " + fleet.ReportPath, control.Node, a.report},

		{"GET /v1/traffic", control.Viewer, a.traffic},
		{"GET /v1/nodes", control.Viewer, a.nodes},
		{"GET /v1/report", control.Viewer, a.evidence},
		{"POST /v1/denials/search", control.Viewer, a.searchDenials},
		{"GET /v1/denials/{id}", control.Viewer, a.explainDenial},
		{"POST /v1/denials/{id}/confirm", control.Viewer, a.confirmDenial},
		{"POST /v1/denials/{id}/mark", control.Editor, a.markDenial},
		{"POST /v1/counters/reset", control.Editor, a.reset},
	}
}

// nodeRoutes returns the routes that every node serves, with or without a control plane.
func (a *API) nodeRoutes() []route {
	return []route{
		{"GET /v1/whoami", control.Viewer, a.whoami},
		{"POST /v1/explain", control.Viewer, a.explainNow},

		{"GET /v1/gateway", control.Viewer, a.withGateway(a.gatewayStatus)},
		{"POST /v1/gateway/purge", control.Editor, a.withGateway(a.purge)},
		{"POST /v1/gateway/ids", control.Editor, a.withGateway(a.addIDs)},

		{"GET /v1/queues", control.Viewer, a.withQueues(a.queues)},
		{"POST /v1/queues/{route}/pause", control.Editor, a.withQueues(a.setPaused(true))},
		{"POST /v1/queues/{route}/resume", control.Editor, a.withQueues(a.setPaused(false))},
		// Whoever has a job's ID can read its response, so even listing jobs needs an editor.
		{"GET /v1/queues/{route}/dead", control.Editor, a.withQueues(a.deadJobs)},
		{"POST /v1/queues/{route}/redrive", control.Editor, a.withQueues(a.takeDead(false))},
		{"POST /v1/queues/{route}/discard", control.Admin, a.withQueues(a.takeDead(true))},
	}
}
