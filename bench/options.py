"""Types of command-line arguments."""

import argparse
import math
from collections.abc import Callable


def at_least(least: float, convert: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := convert(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a number of at least {least:g}")
        return value

    return number


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("must look like jit=off")
    return name, value
