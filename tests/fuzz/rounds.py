"""Running a fuzzer. PGWIDE_FUZZ_EFFORT multiplies its rounds, and PGWIDE_TEST_SEED chooses them."""

import os
import signal
from contextlib import contextmanager
from random import Random

SEED = int(os.environ.get("PGWIDE_TEST_SEED") or 0)
EFFORT = float(os.environ.get("PGWIDE_FUZZ_EFFORT") or 1)
_HANG_SECONDS = 10  # Of this process's own processor time, so that a busy machine makes no difference.
_INPUT_SHOWN = 4_000


def fuzz(rounds, generate, check):
    """Call `check(generate(random))` again and again. A round's input depends only on the seed and its number."""
    __tracebackhide__ = True
    for number in range(round(rounds * EFFORT)):
        given = generate(Random(f"{SEED}/{number}"))
        try:
            with no_hang():
                check(given)
        except Exception as failure:
            failure.add_note(f"seed {SEED}, round {number}, input: {repr(given)[:_INPUT_SHOWN]}")
            raise


@contextmanager
def no_hang():
    def give_up(*_):
        raise AssertionError("it hangs")

    previous = signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
