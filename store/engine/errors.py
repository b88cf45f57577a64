"""The ways in which work on an engine can fail."""


class EngineError(Exception):
    pass


class EngineUnreachable(EngineError):
    """The work may succeed later, and nothing that is stored has been harmed."""


class Overflow(EngineError):
    """A computed number is too large for the engine. The work would fail again on the same rows."""

    def __init__(self) -> None:
        super().__init__("a sum or another computed number is too large for the engine")


class OutOfMemory(EngineError):
    pass


class ResultTooLarge(Exception):
    pass


class EngineBusy(Exception):
    pass
