package redisconn

import "testing"

func TestCodeOf(t *testing.T) {
	for reply, want := range map[string]string{
		"":                            "",
		"NOSCRIPT No matching script": "NOSCRIPT",
		"OOM command not allowed when used memory > 'maxmemory'. script: 1f, on @user_script:9.":                   "OOM",
		"ERR Error running script (call to f_1f): @user_script:9: @user_script: 9: -READONLY You can't write here": "READONLY",
	} {
		if got := CodeOf(reply); got != want {
			t.Errorf("%q: got %q, want %q", reply, got, want)
		}
	}
}
