"""The bounds on every wait in a run."""

TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.02


class Abandoned(Exception):
    """The run cannot go on: something has already gone wrong, or what it waited for never came."""
