package yamlfile

import (
	"reflect"
	"testing"
)

func TestAFaultOfAnAbsentValueIsAtTheStart(t *testing.T) {
	var r Reader
	r.Fail(nil, "add it", "it is %s", "missing")
	if want := (Problems{{1, 1, "it is missing", "add it"}}); !reflect.DeepEqual(r.Err(), want) {
		t.Errorf("got %v, want %v", r.Err(), want)
	}
}
