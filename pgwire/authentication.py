"""The messages of a login, from the startup packet's first answer to ReadyForQuery."""

from dataclasses import dataclass
from typing import Self

from pgwire.framing import Piece, ProtocolError, Reader, frame

OK, CLEARTEXT_PASSWORD, MD5_PASSWORD, SASL, SASL_CONTINUE, SASL_FINAL = 0, 3, 5, 10, 11, 12

MAX_RESPONSE = 65_535  # PostgreSQL's own limit on a password or a token.
MAX_SERVER_MESSAGE = 1 << 20


@dataclass(frozen=True, slots=True)
class Authentication:
    """Any of the server's Authentication messages."""

    code: int
    data: bytes = b""

    @classmethod
    def decode(cls, body: bytes) -> Self:
        return cls(Reader(body).unsigned(4), body[4:])

    @classmethod
    def offering(cls, mechanism: bytes) -> Self:
        return cls(SASL, mechanism + b"\0\0")

    def encode(self) -> bytes:
        return frame(b"R", self.code.to_bytes(4) + self.data)

    @property
    def mechanisms(self) -> list[bytes]:
        return [name for name in self.data.split(b"\0") if name] if self.code == SASL else []


def sasl_initial_response(mechanism: bytes, data: bytes) -> bytes:
    return frame(b"p", mechanism + b"\0" + len(data).to_bytes(4) + data)


def sasl_response(data: bytes) -> bytes:
    return frame(b"p", data)


def decode_password(body: bytes) -> bytes:
    password, terminator, rest = body.partition(b"\0")
    if not terminator or rest:
        raise ProtocolError("invalid password packet size")
    return password


def take_response(buffer: bytearray) -> Piece | None:
    """Remove the client's answer to a challenge, or return None with the buffer untouched."""
    if buffer and buffer[:1] != b"p":
        raise ProtocolError(f"expected password response, got message type {buffer[0]}")
    return _take(buffer, MAX_RESPONSE)


def take_server_message(buffer: bytearray) -> Piece | None:
    return _take(buffer, MAX_SERVER_MESSAGE)


def first_answer(buffer: bytearray) -> Piece | None:
    """The server's challenge, welcome or refusal, past any NegotiateProtocolVersion. It stays in the buffer."""
    rest = buffer.copy()
    message = take_server_message(rest)
    return take_server_message(rest) if message and message.tag == b"v" else message


def _take(buffer: bytearray, max_body: int) -> Piece | None:
    if len(buffer) < 5:
        return None
    length = int.from_bytes(buffer[1:5])
    if not 4 <= length <= max_body + 4:
        raise ProtocolError("invalid length of login message")
    if len(buffer) <= length:
        return None
    data = bytes(buffer[: 1 + length])
    del buffer[: 1 + length]
    return Piece(data[:1], data)
