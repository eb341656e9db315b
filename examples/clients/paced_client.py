"""Calls a rate-limited API, paced through a Weir limit that all callers share.

    python3 paced_client.py WEIR_URL METHOD URL [COUNT]
"""

import json
import os
import random
import sys
import time
from email.message import Message
from email.utils import parsedate_to_datetime
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

IDEMPOTENT = {"GET", "HEAD", "OPTIONS", "PUT", "DELETE"}
PASSING = {429, 502, 503, 504}
MAX_ATTEMPTS = 4
MAX_PAUSE = 60.0
RETRY_RESERVE = 10.0
RETRIES_PER_CALL = 0.1


class RateLimited(Exception):
    """The call was not made, since its turn would come too late."""


def send(request: Request, timeout: float) -> tuple[int, Message, bytes]:
    try:
        response = urlopen(request, timeout=timeout)
    except HTTPError as answer:
        response = answer
    with response:
        return response.status, response.headers, response.read()


def retry_after(headers: Message) -> float:
    text = headers.get("Retry-After", "0")
    try:
        return float(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0.0


class PacedClient:
    """Calls one API, from one thread."""

    def __init__(self, weir_url: str, token: str = "") -> None:
        self.weir_url, self.token = weir_url, token
        self.budget = RETRY_RESERVE
        self.paused_until = 0.0

    def call(self, method: str, url: str, body: bytes | None = None) -> tuple[int, bytes]:
        self.budget = min(self.budget + RETRIES_PER_CALL, RETRY_RESERVE)
        attempt = 1
        while True:
            self._await_turn(url)
            try:
                status, headers, content = send(Request(url, body, method=method), timeout=30)
            except OSError:
                if not self._may_retry(method, attempt):
                    raise
            else:
                asked = retry_after(headers) if status in PASSING else 0.0
                self.paused_until = time.monotonic() + asked
                if status not in PASSING or asked > MAX_PAUSE or not self._may_retry(method, attempt):
                    return status, content
            self.paused_until = max(self.paused_until, time.monotonic()) + random.uniform(0.05, 0.1) * 2**attempt
            attempt += 1

    def _may_retry(self, method: str, attempt: int) -> bool:
        if method not in IDEMPOTENT or attempt == MAX_ATTEMPTS or self.budget < 1:
            return False
        self.budget -= 1
        return True

    def _await_turn(self, url: str) -> None:
        pause = self.paused_until - time.monotonic()
        if pause > MAX_PAUSE:
            raise RateLimited(f"the API asked for a pause, of which {pause:.0f} s are left")
        time.sleep(max(pause, 0))
        check = {"attributes": {"host": urlsplit(url).hostname}, "wait_ms": MAX_PAUSE * 1000}
        request = Request(f"{self.weir_url}/v1/check", json.dumps(check).encode(), {"Weir-Token": self.token})
        decision = json.loads(send(request, timeout=MAX_PAUSE + 5)[2])
        if not decision.get("allowed"):
            raise RateLimited(decision.get("reason") or decision["detail"])
        time.sleep(decision["delay_ms"] / 1000)


def main(weir_url: str, method: str, url: str, count: str = "1") -> None:
    client = PacedClient(weir_url, os.environ.get("WEIR_API_TOKEN", ""))
    for _ in range(int(count)):
        print(client.call(method, url)[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
