"""Why a statement goes to PostgreSQL. The reasons are public: they follow 'postgres:' in a route."""

from enum import StrEnum, auto


class Reason(StrEnum):
    # The session.
    NO_STATEMENT = auto()
    OTHER_DATABASE = auto()
    CACHE_COMMAND = auto()
    MODE_OFF = auto()
    PIPELINE = auto()
    PREPARED_STATEMENT = auto()
    SESSION_SETTING = auto()
    ISOLATION_LEVEL = auto()
    TRANSACTION_WROTE = auto()
    ROW_SECURITY = auto()
    SECURITY_LABEL = auto()
    ERROR = auto()
    # The statement.
    NO_CACHE = auto()
    NOT_A_SELECT = auto()
    UNSUPPORTED_SQL = auto()
    UNSUPPORTED_RELATION = auto()
    UNSAFE_FUNCTION = auto()
    SHADOWED_NAME = auto()
    ORDER_DEPENDENT = auto()
    # The match.
    FACT_MISSING = auto()
    COLUMN_MISSING = auto()
    FILTER_NOT_IMPLIED = auto()
    NO_UNIQUE_KEY = auto()
    REPEATED_ROWS = auto()
    NO_FOREIGN_KEY = auto()
    NULLABLE_FOREIGN_KEY = auto()
    ORPHAN_ROWS = auto()
    # The cache.
    DISABLED = auto()
    NOT_READY = auto()
    VALIDATING = auto()
    STALE = auto()
    BEHIND = auto()
    ENGINE_ERROR = auto()
    ENGINE_BUSY = auto()
    ENGINE_UNREACHABLE = auto()
    WORKER_DOWN = auto()
    # The cost.
    CHEAP_IN_POSTGRES = auto()
    TOO_MANY_ROWS = auto()
    OUT_OF_TIME = auto()


class Refusal(Exception):
    """The reason why a statement goes to PostgreSQL. Proofs return one; a stage that cannot go on raises it.

    Anyone who may run the statement can read the texts, so they name tables, columns and expressions, never a value.
    There is a hint only if following it could help.
    """

    def __init__(self, reason: Reason, detail: str, hint: str | None = None) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.hint = reason, detail, hint

    def again(self) -> "Refusal":
        """Copy a cached refusal for raising, so that the one that is kept gathers no tracebacks."""
        return Refusal(self.reason, self.detail, self.hint)


def unsupported(construct: str) -> Refusal:
    return Refusal(Reason.UNSUPPORTED_SQL, f"{construct} is not supported.")


def sealed_view(name: str | None = None) -> Refusal:
    """Refuse a view that is sealed. Which part of it is at fault is not said, as that is inside it."""
    view = f'view "{name}"' if name else "a view"
    return Refusal(
        Reason.UNSUPPORTED_RELATION,
        f"The engine cannot compute all that is read of {view}, and the role may not read the tables under it.",
        "Simplify the view, or grant SELECT on its tables.",
    )
