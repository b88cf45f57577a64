"""Errors and notices as PostgreSQL words them: a short fact, a detail sentence, and advice in the hint."""

from enum import StrEnum
from typing import Self

from pgwire.framing import Piece, frame


class SqlState(StrEnum):
    SUCCESSFUL_COMPLETION = "00000"
    WARNING = "01000"
    CONNECTION_FAILURE = "08006"
    PROTOCOL_VIOLATION = "08P01"
    FEATURE_NOT_SUPPORTED = "0A000"
    NUMERIC_VALUE_OUT_OF_RANGE = "22003"
    INVALID_DATETIME_FORMAT = "22007"
    CHARACTER_NOT_IN_REPERTOIRE = "22021"
    INVALID_PARAMETER_VALUE = "22023"
    ACTIVE_SQL_TRANSACTION = "25001"
    IDLE_IN_TRANSACTION_SESSION_TIMEOUT = "25P03"
    TRANSACTION_TIMEOUT = "25P04"
    INVALID_AUTHORIZATION_SPECIFICATION = "28000"
    SERIALIZATION_FAILURE = "40001"
    DEADLOCK_DETECTED = "40P01"
    INSUFFICIENT_PRIVILEGE = "42501"
    SYNTAX_ERROR = "42601"
    INVALID_NAME = "42602"
    AMBIGUOUS_COLUMN = "42702"
    UNDEFINED_COLUMN = "42703"
    UNDEFINED_OBJECT = "42704"
    DUPLICATE_OBJECT = "42710"
    WRONG_OBJECT_TYPE = "42809"
    UNDEFINED_PARAMETER = "42P02"
    INSUFFICIENT_RESOURCES = "53000"
    TOO_MANY_CONNECTIONS = "53300"
    PROGRAM_LIMIT_EXCEEDED = "54000"
    OBJECT_NOT_IN_PREREQUISITE_STATE = "55000"
    OBJECT_IN_USE = "55006"
    LOCK_NOT_AVAILABLE = "55P03"
    QUERY_CANCELED = "57014"
    ADMIN_SHUTDOWN = "57P01"
    CANNOT_CONNECT_NOW = "57P03"
    IO_ERROR = "58030"
    UNDEFINED_FILE = "58P01"
    INTERNAL_ERROR = "XX000"


class PgError(Exception):
    """An ErrorResponse or a NoticeResponse, ours or the server's. `position` counts characters from 1."""

    def __init__(
        self,
        sqlstate: str,
        message: str,
        *,
        detail: str | None = None,
        hint: str | None = None,
        position: int | None = None,
        severity: str = "ERROR",
    ) -> None:
        super().__init__(message)
        self.sqlstate, self.message, self.severity = sqlstate, message, severity
        self.detail, self.hint, self.position = detail, hint, position

    def __reduce__(self) -> tuple[object, ...]:
        """It reaches another process as a plain PgError, so that a subclass's module need not be loaded there."""
        fields = {name: getattr(self, name) for name in ("detail", "hint", "position", "severity")}
        return PgError, (str(self.sqlstate), self.message), fields

    @classmethod
    def decode(cls, body: bytes) -> Self:
        """Decode a message's body, without its context field: that is where PostgreSQL echoes parameters."""
        fields = {part[:1]: part[1:].decode(errors="replace") for part in body.split(b"\0") if part}
        position = fields.get(b"P", "")
        return cls(
            fields.get(b"C", SqlState.INTERNAL_ERROR),
            fields.get(b"M", ""),
            detail=fields.get(b"D"),
            hint=fields.get(b"H"),
            position=int(position) if position.isdecimal() and len(position) <= 10 else None,
            severity=fields.get(b"V", "ERROR"),
        )

    def encode(self, codec: str = "utf-8") -> bytes:
        fields = {
            b"S": self.severity,
            b"V": self.severity,
            b"C": self.sqlstate,
            b"M": self.message,
            b"D": self.detail,
            b"H": self.hint,
            b"P": self.position,
        }
        texts = ((code, str(text)) for code, text in fields.items() if text is not None)
        body = b"".join(code + text.encode(codec, "replace") + b"\0" for code, text in texts)
        return frame(b"N" if self.severity in ("NOTICE", "WARNING") else b"E", body + b"\0")


def with_position_moved(message: Piece, characters: int) -> bytes:
    """An error or a notice about a part of a text, as it would be about the whole."""
    if not message.whole:
        return message.data
    fields = message.body.split(b"\0")
    moved = (b"P%d" % (int(each[1:]) + characters) if each[:1] == b"P" else each for each in fields)
    return frame(message.tag, b"\0".join(moved))


def sentence(phrase: str) -> str:
    """A message's wording as a detail's: with a capital and a full stop."""
    return f"{phrase[:1].upper()}{phrase[1:].removesuffix('.')}."


def notice(message: str, *, detail: str | None = None, hint: str | None = None) -> PgError:
    return PgError(SqlState.SUCCESSFUL_COMPLETION, message, detail=detail, hint=hint, severity="NOTICE")


def warning(message: str, *, hint: str | None = None) -> PgError:
    return PgError(SqlState.WARNING, message, hint=hint, severity="WARNING")
