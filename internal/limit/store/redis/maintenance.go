package redis

import (
	"context"

	"github.com/redis/rueidis"
	"github.com/tinylib/msgp/msgp"
)

// maintenanceCall is a call of the heartbeat, scan or restore script. Its arguments have the layout
// that request.go describes, with no steps, and with named arguments in place of the guard.
type maintenanceCall struct {
	script *script
	keys   []string
	rules  []terms
	// fields are the fields of the first key, which the script decodes by the first rule.
	fields    []field
	arguments map[string]any
}

// run makes the call, bypassing the queues, and blocks until Redis replies or ctx ends.
func (s *Store) run(ctx context.Context, c maintenanceCall) (rueidis.RedisMessage, error) {
	client, err := s.connection.client()
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	input := appendClock(nil, s.clocks())
	input = msgp.AppendBool(input, false) // the keys are declared
	input = appendLayout(input, 0, 0, false)
	input = appendGroup(input, 1, c.fields)
	named, err := msgp.AppendMapStrIntf(nil, c.arguments)
	if err != nil {
		return rueidis.RedisMessage{}, err
	}
	arguments := []string{string(input), string(appendRules(nil, c.rules, 0)), string(named)}
	return c.script.run(ctx, client, c.keys, arguments).ToMessage()
}
