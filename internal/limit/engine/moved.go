package engine

import "github.com/weirhq/weir/internal/limit/decision"

// These names are defined in package decision.

type Request = decision.Request
type Usage = decision.Usage
type Reason = decision.Reason
type Decision = decision.Decision
type LimitResult = decision.LimitResult
type ID = decision.ID
type Stamp = decision.Stamp
type InvalidError = decision.InvalidError
type Status = decision.Status
type HotKey = decision.HotKey
type UnknownUnit = decision.UnknownUnit
type Labels = decision.Labels
type Explanation = decision.Explanation
type Verdict = decision.Verdict
type Question = decision.Question
type Identity = decision.Identity
type Issuer = decision.Issuer
type IDReader = decision.IDReader
type Counter = decision.Counter
type Comparison = decision.Comparison
type Difference = decision.Difference
type Differences = decision.Differences
type Burn = decision.Burn
type TicketWish = decision.TicketMode

const OK = decision.OK
const Exempt = decision.Exempt
const LimitExceeded = decision.LimitExceeded
const CostTooLarge = decision.CostTooLarge
const MissingAttribute = decision.MissingAttribute
const UnknownCaller = decision.UnknownCaller
const StoreUnavailable = decision.StoreUnavailable
const Overloaded = decision.Overloaded
const TicketForUnits = decision.TicketForUnits
const TicketAlways = decision.TicketAlways
const TicketIfNeeded = decision.TicketIfNeeded
const TicketNever = decision.TicketNever
const VersionCycle = decision.VersionCycle
const ResetLife = decision.ResetLife
const ListedDifferences = decision.ListedDifferences
const ByLookup = decision.ByLookup

var ErrTicketGone = decision.ErrTicketGone
var ErrTicketFinished = decision.ErrTicketFinished
var ErrPermitLapsed = decision.ErrPermitLapsed
var ErrStoreUnavailable = decision.ErrStoreUnavailable
var KnownStatus = decision.KnownStatus
var ParseID = decision.ParseID
var NewIssuer = decision.NewIssuer
var AsLabel = decision.AsLabel
var DifferencesOf = decision.DifferencesOf
var WishOf = decision.TicketModeOf
var Heaviest = decision.HeaviestKeys
