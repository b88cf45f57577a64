"""Reading pgwide's settings from a client's session. PostgreSQL keeps them, and does not report their changes."""

from accelerator.session.injected import InjectedSession
from pgwire.backend import FAILED
from pgwire.batch import Batch
from pgwire.frontend import Bind
from proxy.relay.relay import Relay
from rewriter.refusal import Refusal

_SELECT = b"SELECT pg_catalog.current_setting($1, true)"


async def read_setting(relay: Relay, name: bytes, *, may_take_snapshot: bool) -> str:
    """A setting's value, which is empty if it was never set. Raises PgError.

    SHOW takes no snapshot, but of a setting that was never set it logs an error in PostgreSQL.
    """
    if relay.pipeline.status == FAILED or not relay.pipeline.between_statements:
        (batch := Batch()).tidy()
        reply = batch.run(_SELECT, bind=Bind(values=(name,)))
        await relay.exchange(batch)
        if batch.error:
            raise batch.error
    else:
        batch = (injected := InjectedSession(relay)).next_batch
        reply = batch.run(_SELECT, bind=Bind(values=(name,))) if may_take_snapshot else batch.run(b"SHOW " + name)
        try:
            await injected.send(last=True)
        except Refusal:
            await injected.abandon()
    return (reply.rows[0][0] or b"").decode(relay.codec, "replace") if reply.is_complete else ""
