package breaker_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/weirhq/weir/breaker"
)

func Example() {
	b, err := breaker.New(breaker.Options{ErrorCount: 2, OnChange: func(s breaker.State) { fmt.Println("now", s) }})
	if err != nil {
		log.Fatal(err)
	}
	for range 3 {
		fmt.Println(b.Do(context.Background(), func(context.Context) error { return errors.New("connection refused") }))
	}
	// Output:
	// connection refused
	// now open
	// connection refused
	// the circuit breaker is open
}

func ExampleBreaker_Allow() {
	b, _ := breaker.New(breaker.Options{ErrorCount: 1, OpenFor: 10 * time.Minute})
	for _, status := range []int{404, 503, 200} {
		switch pass, ok := b.Allow(); {
		case !ok:
			fmt.Println("try again in", b.RetryAfter().Round(time.Minute))
		case status >= 500:
			pass.Report(breaker.Failure)
		default:
			pass.Report(breaker.Success)
		}
		fmt.Println(b.State())
	}
	// Output:
	// closed
	// open
	// try again in 10m0s
	// open
}

func ExampleBreaker_Force() {
	b, _ := breaker.New(breaker.Options{})
	b.Force(breaker.Open, time.Hour)
	fmt.Println(b.State(), b.RetryAfter().Round(time.Minute))
	// Output: open 1h0m0s
}
