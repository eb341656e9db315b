package fallback_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/weirhq/weir/fallback"
)

func Example() {
	ladder, err := fallback.New(fallback.Options{Timeout: time.Second})
	if err != nil {
		log.Fatal(err)
	}
	result, err := fallback.Do(context.Background(), ladder, fallback.Rungs[string]{
		Origin: func(context.Context) (string, error) { return "", errors.New("connection refused") },
		Stale:  func(context.Context) (string, time.Duration, error) { return "12 in stock", time.Minute, nil },
		Static: func() string { return "ask in the shop" },
	})
	fmt.Println(result.Value, "/", result.Source, result.Age, "/", result.Cause, "/", err)
	fmt.Printf("%+v\n", ladder.Counts())
	// Output:
	// 12 in stock / stale 1m0s / connection refused / <nil>
	// {Stale:1 Backup:0 Static:0 Failed:0}
}

func ExampleUnrepeatable() {
	ladder, _ := fallback.New(fallback.Options{})
	_, err := fallback.Do(context.Background(), ladder, fallback.Rungs[string]{
		Origin: func(context.Context) (string, error) {
			return "", fallback.Unrepeatable(errors.New("no answer to the payment"))
		},
		Backup: func(context.Context) (string, error) { return "paid twice", nil },
	})
	fmt.Println(err)
	// Output: The service is not available right now. Try again shortly.
}

func ExampleFinal() {
	ladder, _ := fallback.New(fallback.Options{})
	_, err := fallback.Do(context.Background(), ladder, fallback.Rungs[string]{
		Origin: func(context.Context) (string, error) { return "", fallback.Final(errors.New("no such product")) },
		Static: func() string { return "ask in the shop" },
	})
	fmt.Println(err)
	// Output: no such product
}
