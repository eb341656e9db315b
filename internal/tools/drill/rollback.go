package drill

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/weirhq/weir/internal/agent/follow"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/reload"
)

// badPolicy denies every request. The rollback scenario enforces it and then rolls it back.
const badPolicy = "{owner: drill, limits: [{name: mistake, rate: 0/s}]}"

// rollback is the control plane of the rollback scenario, with the timing of the rollback.
type rollback struct {
	plane     *control.Plane
	dir       string
	followers []*follow.Follower
	// good is the version number of the drilled policy.
	good int64
	// took is the time from the rollback command until every node ran the good version again.
	// restored is when that happened, and is zero if it never did.
	took     time.Duration
	restored time.Time
}

func operator() control.Actor { return control.Actor{Name: "drill", Role: control.Admin} }

// startRollback starts a control plane in a temporary folder, and enforces the policy in source.
func startRollback(ctx context.Context, source []byte) (r *rollback, err error) {
	r = &rollback{}
	source, err = standalone(source)
	if err != nil {
		return nil, err
	}
	r.dir, err = os.MkdirTemp("", "weir-drill-")
	if err != nil {
		return nil, err
	}
	r.plane, err = control.Open(control.Options{DataDir: r.dir})
	if err == nil {
		r.good, err = r.apply(ctx, string(source))
	}
	if err != nil {
		r.close()
		return nil, err
	}
	return r, nil
}

// standalone returns the policy without the parts that a drill cannot run: its lookup, JWT and
// region settings. It also sets an owner, which a control plane requires.
func standalone(source []byte) ([]byte, error) {
	root, err := yamlfile.Load(source)
	if err != nil {
		return nil, err
	}
	var strip func(n *yamlfile.Node, keys ...string)
	strip = func(n *yamlfile.Node, keys ...string) {
		for i := 0; yamlfile.IsMap(n) && i < len(n.Content); i += 2 {
			key := n.Content[i].Value
			// An attribute may also be named "regions". Its value is not a map, and it must stay.
			isAttribute := key == "regions" && !yamlfile.IsMap(n.Content[i+1])
			if slices.Contains(keys, key) && !isAttribute {
				n.Content = slices.Delete(n.Content, i, i+2)
				i -= 2
			}
		}
		for _, child := range n.Content {
			strip(child, "regions")
		}
	}
	resolveAliases(root)
	strip(root, "lookup", "jwt", "owner")
	root.Content = append(root.Content, yamlfile.Scalar("owner"), yamlfile.Scalar("drill"))
	return yaml.Marshal(root)
}

// resolveAliases replaces each alias with the node that it refers to, so that removing an anchored
// node leaves no dangling alias.
func resolveAliases(n *yamlfile.Node) {
	n.Anchor = ""
	for i, child := range n.Content {
		if child.Alias != nil {
			n.Content[i] = child.Alias
		}
		resolveAliases(n.Content[i])
	}
}

// apply enforces source as a new version, and returns the version's number.
func (r *rollback) apply(ctx context.Context, source string) (int64, error) {
	proposal := control.Proposal{Document: policy.Document{Source: source}, Reason: "a drill"}
	// The control plane may take the bad policy's limit for a renamed budget, and would then refuse
	// the version unless that change is acknowledged.
	check, err := r.plane.Check(ctx, proposal.Document)
	if err != nil {
		return 0, err
	}
	for _, change := range check.Changes {
		if change.Budget != "" {
			proposal.Acknowledge = append(proposal.Acknowledge, change.Budget)
		}
	}
	v, err := r.plane.Apply(ctx, operator(), proposal)
	return v.Number, err
}

// startNode returns an engine that follows the control plane. Call stop even after an error.
func (r *rollback) startNode(ctx context.Context, options engine.Options) (e *engine.Engine, stop func(), err error) {
	f := follow.New(follow.Options{Control: r.plane.Local(), Logger: slog.New(slog.DiscardHandler)})
	options.Policy = policy.Empty()
	current, err := reload.Start(options)
	f.Attach(current)
	if err == nil {
		err = f.WaitForPolicy(ctx)
	}
	f.Start()
	r.followers = append(r.followers, f)
	stop = func() {
		f.Stop()
		current.Close()
		f.Close()
	}
	return current.Engine, stop, err
}

// play enforces badPolicy, leaves it on every node for the given duration, and rolls it back.
func (r *rollback) play(ctx context.Context, lasts time.Duration) error {
	bad, err := r.apply(ctx, badPolicy)
	err = errors.Join(err, r.await(ctx, bad), sleep.For(ctx, lasts))
	if err != nil {
		return err
	}
	start := time.Now()
	if _, err := r.plane.Rollback(ctx, operator(), control.RollbackRequest{}); err != nil {
		return err
	}
	if r.await(ctx, r.good) == nil {
		r.took = time.Since(start)
		r.restored = time.Now()
	}
	return nil
}

// await waits for every node to receive the latest revision, and fails unless each then runs the
// given version.
func (r *rollback) await(ctx context.Context, version int64) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	for _, f := range r.followers {
		if f.Await(ctx, r.plane.LatestRevision()).Version != version {
			return errors.New("a node did not get a new version")
		}
	}
	return nil
}

// review adds the findings about the rollback to result. It returns the calls that the good version
// decided, which must look as if the bad version had never run.
func (r *rollback) review(result *Result, calls []*call) []*call {
	mistaken := filter(calls, func(c *call) bool { return c.version != r.good })
	late := filter(mistaken, func(c *call) bool { return c.sent.After(r.restored) })
	if r.restored.IsZero() {
		result.addFinding(Fail, "a node still ran the mistake %v after the rollback", waitTimeout)
	} else if len(late) > 0 {
		result.addFinding(
			Fail,
			"%d requests were decided by the mistaken version after every node said that it had rolled back",
			len(late),
		)
	}
	if admitted := filter(mistaken, func(c *call) bool { return c.admitted }); len(admitted) > 0 {
		result.addFinding(Fail, "%d requests were admitted in the name of a version that denies all", len(admitted))
	}
	result.Mistaken = len(mistaken)
	result.Rollback = inMilliseconds(r.took)
	return filter(calls, func(c *call) bool { return c.version == r.good })
}

func (r *rollback) close() {
	if r.plane != nil {
		_ = r.plane.Close() // Its data is deleted next, so an error does not matter.
	}
	_ = os.RemoveAll(r.dir)
}
