"""Waiting on a condition, so that no test depends on how fast the machine is."""

import time

POLL_INTERVAL = 0.01


def wait_until(predicate, timeout=30):
    """Call `predicate` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() >= deadline:
            raise AssertionError(f"still {result!r} after {timeout} s: {predicate!r}")
        time.sleep(POLL_INTERVAL)
    return result
