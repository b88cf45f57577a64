import os
import signal
from contextlib import contextmanager, suppress

import pytest


@pytest.fixture
def frozen():
    """A context in which a process is stopped."""

    @contextmanager
    def freeze(pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    return freeze
