package shadow

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

func TestShadowKeepsAPermitsJobsInOrder(t *testing.T) {
	jobs := make([]*job, 3*jobsInGroup)
	for i := range jobs {
		jobs[i] = &job{shard: i / 200}
	}
	testenv.Equal(t, "without tickets", len(inGroups(jobs)[0]), jobsInGroup)
	jobs[0].step.Ticket.Action = store.Open
	testenv.Equal(t, "with one", fmt.Sprint(len(inGroups(jobs)), len(inGroups(jobs)[0])), "2 200")
}
