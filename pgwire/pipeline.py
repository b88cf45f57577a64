"""Which request each of the server's messages answers, and what state that leaves the server in."""

from collections import deque
from typing import Generic, TypeVar

from pgwire.backend import FAILED, IDLE, IN_TRANSACTION
from pgwire.batch import Reply
from pgwire.framing import Piece

Note = TypeVar("Note")

# For each request, the messages that end its reply.
_ENDS = {b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"Tn", b"E": b"CIs", b"S": b"Z", b"Q": b"Z", b"F": b"Z"}
_BEGINS = (b"BEGIN\0", b"START TRANSACTION\0")
_READS = (b"SELECT", b"SET", b"RESET", b"SHOW", b"DECLARE", b"FETCH", b"MOVE", b"CLOSE", b"SAVEPOINT", b"RELEASE")


class Pipeline(Generic[Note]):
    """A model of the server's side of one connection. Each request may carry a note, for its replies.
    Requests whose note is a Reply are the proxy's own. The state moves only in `sent` and `received`, which the
    owner calls in wire order, except that the owner may set `lost` and `executed`.

    The server answers requests in order, except that after an error in the extended protocol it
    ignores everything up to the next Sync, and that it ignores Syncs during COPY FROM STDIN.
    """

    __slots__ = (
        "_bound",
        "_copies_ended",
        "_may_have_written",
        "_pending",
        "_syncs_ignored",
        "awaits_copy_data",
        "cursor_commands",
        "errors",
        "executed",
        "executions",
        "lost",
        "skipping",
        "status",
        "transactions",
    )

    def __init__(self) -> None:
        self._pending: deque[tuple[bytes, Note | None]] = deque([(b"S", None)])  # A login ends like a Sync.
        # What the client's own requests have done since the last ReadyForQuery. BEGIN does not count as executed.
        self._bound = self.executed = self._may_have_written = False
        self._syncs_ignored = self.awaits_copy_data = False
        self._copies_ended = 0  # COPYs that the client ended before the server said that they had begun.
        self.status = IDLE
        self.executions = self.transactions = self.cursor_commands = 0  # Counts of those known to have ended.
        self.errors = 0  # Of the client's own requests.
        self.skipping = False  # The server is waiting for a Sync that has not been sent.
        self.lost = False  # The model may be wrong, for good: only relaying is safe.

    @property
    def drained(self) -> bool:
        return not self._pending

    @property
    def between_statements(self) -> bool:
        """Whether a Sync sent now would commit, end or revive nothing of the client's."""
        return self.drained and self.will_be_between_statements()

    def will_be_between_statements(self, *, if_parsed: bool = False) -> bool:
        """The same, once the proxy's own requests are answered and, `if_parsed`, the client's Parses have succeeded."""
        if self.skipping or self.executed or (self._bound and self.status != IN_TRANSACTION):
            return False
        return all(isinstance(note, Reply) or (if_parsed and tag == b"P") for tag, note in self._pending)

    def awaits(self, note: Note) -> bool:
        return any(each is note for _, each in self._pending)

    @property
    def has_only_read(self) -> bool:
        """Whether the client has only read, without an error, since the last ReadyForQuery. Then `status` is right."""
        return self.drained and not (self._may_have_written or self.skipping or self.lost or self.status == FAILED)

    def sent(self, tag: bytes, note: Note | None = None) -> None:
        if self.lost:
            return
        if tag in (b"c", b"f"):  # CopyDone and CopyFail.
            self.lost = not self._syncs_ignored and self._pending_execute()
            self._copies_ended += bool(self._pending) and not self.awaits_copy_data
            self._syncs_ignored = self.awaits_copy_data = False
        elif self.awaits_copy_data and not self._syncs_ignored and tag == b"S":
            self.lost = True  # It is ignored, unless the COPY has failed by then.
        elif tag == b"S":
            self.skipping = False
            if not self._syncs_ignored:
                self._pending.append((tag, note))
        elif tag in _ENDS and not self.skipping:
            self._pending.append((tag, note))

    def received(self, piece: Piece) -> Note | None:
        """The note of the request that this message answers."""
        if not self._pending or (self.lost and not any(isinstance(note, Reply) for _, note in self._pending)):
            return None  # Our own requests went out while the model held, so their replies are still known.
        request, note = self._pending[0]
        tag = piece.tag
        if tag == b"Z":
            self.lost |= _ENDS[request] != b"Z"
            self.became_ready(piece.body)
            self.executions += request != b"S"
        elif not isinstance(note, Reply):
            self.errors += tag == b"E"
            if tag == b"C" and piece.data.startswith((b"DECLARE", b"CLOSE"), 5):
                self.cursor_commands += 1
            if tag == b"G":
                self.awaits_copy_data, self._copies_ended = not self._copies_ended, max(self._copies_ended - 1, 0)
                self.lost |= request == b"Q" and len(self._pending) > 1 and self._pending[1][0] == b"S"
            if tag == b"2":
                self._bound = True
            elif request == b"E":
                self._on_execute_reply(piece)
        if tag in _ENDS[request]:
            self._pending.popleft()
        elif tag == b"E" and _ENDS[request] != b"Z":
            while self._pending and self._pending[0][0] != b"S":
                self._pending.popleft()
            self.skipping = not self._pending
        return note

    def became_ready(self, status: bytes) -> None:
        """Note a ReadyForQuery. The owner calls this for an exchange that it did not show to `sent` and `received`."""
        self._copies_ended, self.awaits_copy_data = 0, False
        self.status, self._bound, self.executed, self._may_have_written = status, False, False, False
        self.transactions += status == IDLE

    def _on_execute_reply(self, piece: Piece) -> None:
        if piece.tag == b"C" and piece.body in _BEGINS:
            self.status = IN_TRANSACTION
        elif piece.tag == b"G":  # CopyInResponse.
            self._syncs_ignored = True
            while len(self._pending) > 1 and self._pending[1][0] == b"S":
                del self._pending[1]
        elif piece.tag == b"E" and self._syncs_ignored:
            self.lost = True  # No message says whether the COPY failed before or after reading its Sync.
        elif piece.tag in (b"C", b"I", b"s"):
            self.executed = True
            self.executions += 1
            self._may_have_written |= piece.tag == b"C" and not piece.body.startswith(_READS)

    def _pending_execute(self) -> bool:
        return any(request == b"E" for request, _ in self._pending)
