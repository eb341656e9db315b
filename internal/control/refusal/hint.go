package refusal

// Hint identifies the situation behind a refusal or a warning, so that a frontend can name the flag
// or the command that helps. The comment on each Code says which of the other fields are set.
type Hint struct {
	Code    Code
	Version int64
	Name    string
	Names   []string
	Cause   string
}

// Code identifies the situation behind a refusal or a warning. The zero Code means that there is no
// hint.
type Code int

const (
	// BadDatabaseURL means that the PostgreSQL URL cannot be parsed.
	BadDatabaseURL Code = iota + 1
	// UnknownDatabase means that the database's address names neither PostgreSQL nor SQLite.
	UnknownDatabase
	// NoDatabase means that neither a database nor a data dir was given.
	NoDatabase
	// NotABackup means that the input was not written as a backup.
	NotABackup

	// NoToken means that the call came without a token.
	NoToken
	// NoSuchToken means that no valid token has the name that was to be revoked.
	NoSuchToken
	// RootToken means that the token to revoke is the node's own, which is not in the database.
	RootToken

	// OwnPolicyFile means that this node's policy file is the source of truth.
	OwnPolicyFile
	// OtherPolicyFile means that the policy file of the node Name is the source of truth.
	OtherPolicyFile
	// Takeover means that the policy file Name may not replace the enforced Version. Cause says
	// why.
	Takeover

	// StaleFile means that a proposed file was copied from an older version than the enforced
	// Version.
	StaleFile
	// StaleBase means that a proposal claims to be an edit of a version that is not the enforced
	// version.
	StaleBase
	// OutdatedVersion means that another version has been enforced since this version was proposed.
	OutdatedVersion
	// MustAcknowledge means that the budgets in Names would start afresh, and are not acknowledged.
	MustAcknowledge
	// NeedlessAcknowledge means that an acknowledged budget does not start afresh.
	NeedlessAcknowledge

	// OwnWork means that the author tried to review their own version or exemption.
	OwnWork
	// SelfApproveNeedsAdmin means that someone other than an admin asked for self-approval.
	SelfApproveNeedsAdmin
	// SelfApproveNeedsReason means that a self-approval came without a reason.
	SelfApproveNeedsReason
	// TooLateToReview means that the version has been enforced, so only a rollback can undo it.
	TooLateToReview
	// NotApproved means that Version, whose author is Name, cannot be promoted without approval.
	NotApproved

	// RolloutInProgress means that another version is being rolled out.
	RolloutInProgress
	// CanaryNeedsAttribute means that a canary has no attribute by which to pick its callers.
	CanaryNeedsAttribute
	// CanaryNeedsCallers means that a canary has neither a percentage nor values to include.
	CanaryNeedsCallers
	// RollbackWeakens means that a rollback may admit callers who are denied now, and needs an
	// admin.
	RollbackWeakens

	// EmptyTable means that a version's lookup reads a table that has no rows.
	EmptyTable
	// NeedsOneExpiry means that an exemption has both a duration and an end time, or neither.
	NeedsOneExpiry
	// ExemptionTooLong means that an exemption would outlast the configured maximum.
	ExemptionTooLong
	// BeyondHistory means that a span of time is out of the range for which traffic is kept.
	BeyondHistory
	// UnknownDenial means that nothing is known of the denial with the given ID.
	UnknownDenial

	// CodeCount is one more than the last Code.
	CodeCount
)
