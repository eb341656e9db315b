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

// mistake is the version that has to be taken back.
const mistake = "{owner: drill, limits: [{name: mistake, rate: 0/s}]}"

// rollback is a control plane with the drilled policy, and what became of a mistake on it.
type rollback struct {
	plane     *control.Plane
	dir       string
	followers []*follow.Follower
	good      int64
	// took is from the command until every node had the good version back, which was at restored.
	took     time.Duration
	restored time.Time
}

func operator() control.Actor { return control.Actor{Name: "drill", Role: control.Admin} }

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

// standalone takes out of a policy what a drill does without, and gives it the owner that a control plane needs.
func standalone(source []byte) ([]byte, error) {
	root, err := yamlfile.Load(source)
	if err != nil {
		return nil, err
	}
	var strip func(n *yamlfile.Node, keys ...string)
	strip = func(n *yamlfile.Node, keys ...string) {
		for i := 0; yamlfile.IsMap(n) && i < len(n.Content); i += 2 {
			// An attribute may be named regions, and then has values in place of settings.
			if key := n.Content[i].Value; slices.Contains(keys, key) &&
				(key != "regions" || yamlfile.IsMap(n.Content[i+1])) {
				n.Content = slices.Delete(n.Content, i, i+2)
				i = i - 2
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

// resolveAliases lets a node with an anchor be taken out.
func resolveAliases(n *yamlfile.Node) {
	n.Anchor = ""
	for i, child := range n.Content {
		if child.Alias != nil {
			n.Content[i] = child.Alias
		}
		resolveAliases(n.Content[i])
	}
}

func (r *rollback) apply(ctx context.Context, source string) (int64, error) {
	proposal := control.Proposal{Document: policy.Document{Source: source}, Reason: "a drill"}
	// The mistake may pass for one of the drilled budgets under a new name.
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

// startNode gives an engine that follows the control plane.
func (r *rollback) startNode(ctx context.Context, options engine.Options) (e *engine.Engine, stop func(), err error) {
	f := follow.New(follow.Options{Control: r.plane.Local(), Logger: slog.New(slog.DiscardHandler)})
	options.Policy = policy.Empty()
	current, err := reload.Start(options)
	f.Attach(current)
	if err == nil {
		err = f.First(ctx)
	}
	f.Start()
	r.followers = append(r.followers, f)
	return current.Engine, func() {
		f.Stop()
		current.Close()
		f.Close()
	}, err
}

// play enforces the mistake, leaves it on every node for a while, and rolls it back.
func (r *rollback) play(ctx context.Context, lasts time.Duration) error {
	bad, err := r.apply(ctx, mistake)
	err = errors.Join(err, r.await(ctx, bad), sleep.For(ctx, lasts))
	if err != nil {
		return err
	}
	start := time.Now()
	if _, err := r.plane.Rollback(ctx, operator(), control.RollbackRequest{}); err != nil {
		return err
	}
	if r.await(ctx, r.good) == nil {
		r.took, r.restored = time.Since(start), time.Now()
	}
	return nil
}

func (r *rollback) await(ctx context.Context, version int64) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, f := range r.followers {
		if f.Await(ctx, r.plane.LatestRevision()).Version != version {
			return errors.New("a node did not get a new version")
		}
	}
	return nil
}

// review leaves the calls that the good version answered, which must be as if there had been no mistake.
func (r *rollback) review(result *Result, calls []*call) []*call {
	mistaken := only(calls, func(c *call) bool { return c.version != r.good })
	if r.restored.IsZero() {
		result.add(Fail, "a node still ran the mistake %v after the rollback", patience)
	} else if late := only(mistaken, func(c *call) bool { return c.sent.After(r.restored) }); len(late) > 0 {
		result.add(Fail, "%d requests met the mistake after every node said that it had rolled back", len(late))
	}
	if admitted := only(mistaken, func(c *call) bool { return c.admitted }); len(admitted) > 0 {
		result.add(Fail, "%d requests were admitted in the name of a version that denies all", len(admitted))
	}
	result.Mistaken, result.Rollback = len(mistaken), inMilliseconds(r.took)
	return only(calls, func(c *call) bool { return c.version == r.good })
}

func (r *rollback) close() {
	if r.plane != nil {
		_ = r.plane.Close() // its folder goes next
	}
	_ = os.RemoveAll(r.dir)
}
