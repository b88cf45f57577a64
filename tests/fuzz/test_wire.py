"""The protocol's decoders give a value or a ProtocolError, and lose no byte."""

import struct
from contextlib import suppress

import pytest

from pgwire import backend, values
from pgwire.errors import PgError
from pgwire.framing import Piece, ProtocolError, Splitter
from pgwire.frontend import Bind, Execute, Parse, Startup
from pgwire.pipeline import Pipeline
from tests.fuzz.exchanges import MESSAGES, mutated_exchange
from tests.fuzz.mutations import chunks, mutated_bytes
from tests.fuzz.rounds import fuzz
from tests.support.wire import PROTOCOL_3_0, frame

ERROR = b"SERROR\0VERROR\0C42601\0Msyntax error\0Dd\0Hh\0P15\0\0"
REPLIES = [
    *(frame(tag) for tag in (b"1", b"2", b"3", b"n", b"s", b"I", b"c")),
    *(frame(b"Z", status) for status in (b"I", b"T", b"E", b"")),
    *(frame(b"C", tag) for tag in (b"SELECT 1\0", b"BEGIN\0", b"COMMIT\0", b"DECLARE CURSOR\0", b"")),
    *(frame(tag, bytes(3)) for tag in (b"T", b"t", b"D", b"G", b"H", b"W", b"d", b"V", b"?")),
    *(frame(tag, ERROR) for tag in (b"E", b"N")),
]

# By name: a decoder, and valid input for it.
DECODERS = {
    "error": (lambda body: PgError.decode(body).encode(), [ERROR]),
    "fields": (backend.decode_fields, [backend.row_description([backend.Field(b"a"), backend.Field(b"b", 1, 2)])[5:]]),
    "rows": (backend.decode_rows, [backend.data_row((b"one", None, b"")) * 2]),
    "float": (values.decode_float, [struct.pack("!f", 1.5), struct.pack("!d", 1.5)]),
    "numeric": (values.decode_numeric, [struct.pack("!6h", 2, 0, 0x4000, 2, 1, 5000), b"\0\0\0\0\xc0\0\0\0"]),
    "array": (values.decode_array, [struct.pack("!8i", 1, 1, 23, 2, 1, 4, 7, -1)]),
}


@pytest.mark.parametrize("name", DECODERS)
def test_what_a_server_sends(name):
    decode, samples = DECODERS[name]
    for sample in samples:
        decode(sample)

    def check(data):
        with suppress(ProtocolError):
            decode(data)

    fuzz(1000, lambda random: mutated_bytes(random, random.choice(samples)), check)


@pytest.mark.parametrize(("tag", "kind"), [(b"P", Parse), (b"B", Bind), (b"E", Execute)])
def test_a_request_that_decodes_encodes_to_the_same_bytes(tag, kind):
    bodies = [message[5:] for message in MESSAGES if message[:1] == tag]

    def check(body):
        with suppress(ProtocolError):
            assert kind.decode(body).encode() == frame(tag, body)

    fuzz(1000, lambda random: mutated_bytes(random, random.choice(bodies)), check)


def test_startup_packets():
    valid = frame(b"", struct.pack("!i", PROTOCOL_3_0) + b"user\0ann\0database\0shop\0\0")

    def check(parts):
        buffer, taken = bytearray(), b""
        with suppress(ProtocolError):
            for part in parts:
                buffer += part
                while packet := Startup.take(buffer):
                    assert isinstance(packet.parameters, dict)
                    taken += packet.encode()
            assert taken + buffer == b"".join(parts)

    fuzz(1000, lambda random: chunks(random, mutated_bytes(random, valid * 2)), check)


def test_the_splitter_finds_the_same_messages_however_the_bytes_arrive():
    def split(parts):
        splitter = Splitter(bulk=b"D")
        try:
            pieces = [piece for part in parts for piece in splitter.feed(part)]
        except ProtocolError:
            return None
        return b"".join(piece.data for piece in pieces), [piece for piece in pieces if piece.tag != b"D"]

    def check(parts):
        at_once = split([stream := b"".join(parts)])
        assert split(parts) == at_once
        assert at_once is None or stream.startswith(at_once[0])

    fuzz(1000, lambda random: chunks(random, mutated_bytes(random, b"".join(mutated_exchange(random)))), check)


def test_the_pipeline_takes_requests_and_replies_in_any_order():
    def generate(random):
        events = [("sent", message) for message in mutated_exchange(random)]
        for reply in random.choices(REPLIES, k=20):
            events.insert(random.randint(0, len(events)), ("received", reply))
        return events

    def check(events):
        pipeline, answered = Pipeline(), []
        for number, (event, message) in enumerate(events):
            if event == "sent":
                pipeline.sent(message[:1], number)
            elif (note := pipeline.received(Piece(message[:1], message))) is not None:
                answered.append(note)
        assert answered == sorted(answered)

    fuzz(1000, generate, check)
