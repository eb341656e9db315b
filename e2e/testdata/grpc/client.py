"""Calls a node with grpcio, and prints what comes back.

The arguments are the node's address and, for TLS, a certificate and its key. The messages are
encoded here, so that no generated code is needed.
"""

import collections
import pathlib
import sys
import time

import grpc

TOKEN = [("weir-token", "secret")]
TIMEOUT = 60


def field(number, content):
    """Encodes a protobuf field that has a length."""
    encoded, size = bytearray([number << 3 | 2]), len(content)
    while size > 127:
        encoded.append(size & 127 | 128)
        size >>= 7
    return bytes(encoded) + bytes([size]) + content


def request(key, descriptors=1):
    return field(1, b"edge") + field(2, field(1, field(1, key) + field(2, b"u"))) * descriptors


def outcome(future):
    """Returns a call's error, or else the overall code with which its response begins."""
    if future.exception():
        return future.code().name
    return {b"\x08\x01": "OK", b"\x08\x02": "OVER_LIMIT"}[future.result()[:2]]


def connect(address, cert=None, key=None):
    target, options = "ipv4:" + address, [("grpc.enable_http_proxy", 0)]
    if not cert:
        return grpc.insecure_channel(target, options)
    cert, key = pathlib.Path(cert).read_bytes(), pathlib.Path(key).read_bytes()
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(cert, key, cert), options)


def main(channel):
    def tally(message, count=1, name="ShouldRateLimit", metadata=TOKEN, **options):
        method = channel.unary_unary("/envoy.service.ratelimit.v3.RateLimitService/" + name)
        futures = [method.future(message, TIMEOUT, metadata, **options) for _ in range(count)]
        return sorted(collections.Counter(map(outcome, futures)).items())

    print("at once", tally(request(b"user"), 300))
    print("large", tally(request(b"other", 1000), 10))
    print("gzip", tally(request(b"other", 1000), compression=grpc.Compression.Gzip))
    print("too large", tally(field(1, bytes(3 << 20)), 20))
    print("no token", tally(request(b"user"), metadata=[]))
    print("no method", tally(b"", name="Missing"))

    health = "/grpc.health.v1.Health/"
    print("health", channel.unary_unary(health + "Check")(field(1, b"ratelimit"), TIMEOUT).hex())
    watch = channel.unary_stream(health + "Watch")(b"", TIMEOUT)
    print("watch", next(watch).hex())
    watch.cancel()
    reflect = channel.stream_stream("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo")
    print("reflection", [b"RateLimitService" in r for r in reflect(iter([field(7, b"")] * 2), TIMEOUT)])

    # This outlasts several connections.
    seen, end = set(), time.monotonic() + 1
    while time.monotonic() < end:
        seen.update(name for name, _ in tally(request(b"other"), 8))
        time.sleep(0.002)
    print("reconnecting", sorted(seen))


with connect(*sys.argv[1:]) as opened:
    main(opened)
