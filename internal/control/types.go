package control

import (
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/backup"
	"github.com/weirhq/weir/internal/control/commands"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/policyfile"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/review"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tables"
	"github.com/weirhq/weir/internal/control/tokens"
	"github.com/weirhq/weir/internal/control/traffic"
	"github.com/weirhq/weir/internal/control/usage"
	"github.com/weirhq/weir/internal/control/versions"
)

// The packages below this one define the data that a Plane takes and returns. These aliases let a
// caller use a Plane with this one import. Each definition documents its fields.
type (
	// Refusal is the error for a call that the control plane understood and would not carry out.
	Refusal = refusal.Error

	// Actor identifies who made a call.
	Actor = access.Actor
	// Role says what a token may do.
	Role = access.Role
	// Token is a named token.
	Token = tokens.Token

	// Version is an immutable policy, together with its review and its state.
	Version = versions.Version
	// Proposal is a request to store a new version.
	Proposal = versions.Proposal
	// DiffRequest asks how a version or a document differs from a version.
	DiffRequest = versions.DiffRequest
	// Diff lists the changes from one version to another.
	Diff = versions.Diff
	// Check lists the problems and changes that proposing a policy document would find.
	Check = versions.Check
	// Review is the approval or rejection of a version or an exemption.
	Review = review.Review
	// Verdict is what a reviewer sends with an approval or a rejection.
	Verdict = review.Request
	// Promotion says which stage of a rollout a version goes to.
	Promotion = rollout.Promotion
	// Guard reports how much of its error budget a canary has used.
	Guard = rollout.Guard
	// Burned describes a canary that was rolled back for spending its error budget.
	Burned = state.Burned
	// RollbackRequest asks for a rollback.
	RollbackRequest = rollout.RollbackRequest
	// Rollback describes what a rollback did, or would do.
	Rollback = rollout.Rollback
	// Recorded is the result of recording one load of the policy file.
	Recorded = policyfile.Recorded

	// Exemption is a temporary exemption, with its review and its state.
	Exemption = exemptions.Exemption
	// ExemptionRequest asks for an exemption.
	ExemptionRequest = exemptions.Request
	// Terms say whom an exemption covers and for how long.
	Terms = exemptions.Terms

	// Table is a table's name and its number of rows.
	Table = tables.Table
	// Edit is a change to some rows of one table.
	Edit = tables.Edit
	// Import is a CSV file whose rows are to be stored in a table.
	Import = tables.Import
	// Edited is the result of an edit or an import.
	Edited = tables.Edited

	// NodeStatus is the summary of a node's last report.
	NodeStatus = nodes.Status
	// NodeDetail is the whole of a node's last report.
	NodeDetail = nodes.Detail
	// ForceRequest asks to hold a gateway's route or breaker in one state.
	ForceRequest = commands.ForceRequest

	// Traffic is the whole fleet's traffic, over a span of time that ends now.
	Traffic = traffic.Summary
	// UsageQuery selects and groups the usage of language models.
	UsageQuery = usage.Query
	// UsageReport is the result of a UsageQuery.
	UsageReport = usage.Report
	// UsageRow is the usage of one group in a UsageReport.
	UsageRow = usage.Row

	// Explained is what is known of one denial.
	Explained = denials.Explained
	// DenialQuery selects denials.
	DenialQuery = denials.Query
	// DenialPage is the result of a DenialQuery.
	DenialPage = denials.Page
	// Guess lists the attributes that an operator believes a denied request had.
	Guess = denials.Guess
	// MarkRequest asks to mark a denial as wrong, or to remove the mark.
	MarkRequest = denials.MarkRequest

	// Filter selects entries of the audit log.
	Filter = audit.Filter
	// AuditPage is a selection of audit entries, with the head of the whole log.
	AuditPage = audit.Page
	// Restored says what a restored backup held.
	Restored = backup.Restored
)

// These are the roles. Package access says what each may do.
const (
	Viewer   = access.Viewer
	Editor   = access.Editor
	Approver = access.Approver
	Admin    = access.Admin
	Node     = access.Node
)

// Roles returns every role.
func Roles() []Role { return access.Roles() }

const (
	// SQLiteName is the name of the database's file in a data dir.
	SQLiteName = db.SQLiteName
	// MaxImportSize is the size in bytes of the largest CSV file that can be imported.
	MaxImportSize = tables.MaxImportSize
	// BackupStart is the text with which every backup begins.
	BackupStart = backup.Start
)

// ErrNewerSchema says that a later release of Weir wrote the database or the backup.
var ErrNewerSchema = db.ErrNewerSchema
