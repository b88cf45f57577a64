"""A client's connection to PostgreSQL, used from the worker by way of the relay that holds it."""

from collections.abc import Callable

from pgwire.batch import Batch
from pgwire.errors import PgError
from proxy.cancellation import Cancellation
from proxy.processes.link import Call
from proxy.processes.messages import Cancel, Replies


class RemoteClient(Cancellation):
    """The worker's `ClientConnection`. It lasts as long as its session, and serves one call at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.in_transaction = False
        self.call: Call | None = None
        self.on_answered: Callable[[float], object] | None = None  # For the statement that was last passed through.

    def begin(self, call: Call, in_transaction: bool) -> None:
        def on_message(message: Cancel | Replies) -> None:
            if isinstance(message, Cancel):
                self.cancel()
            else:
                call.deliver(message)

        self.call, self.in_transaction, self.is_cancelled = call, in_transaction, False
        self.on_answered, call.on_message = None, on_message

    async def exchange(self, batch: Batch) -> None:
        assert self.call
        self.call.send([(message, reply.drops_rows) for message, reply in batch.requests])
        replies: Replies = await self.call.receive()
        replies.fill_in(batch)
        self.in_transaction = replies.in_transaction

    def tell(self, notice: PgError) -> None:
        if self.call:
            self.call.send(notice)
