"""What the proxy remembers of a client's statements."""

from dataclasses import dataclass

from accelerator.interface import postgres_route
from pgwire.frontend import Parse
from proxy.commands.verbs import Command
from proxy.relay.relay import Watcher
from rewriter.refusal import Reason

_MAX_STATEMENTS = 2_000


@dataclass(slots=True)
class Routes:
    last: str = postgres_route(Reason.NO_STATEMENT)  # What SHOW pgwide.last_route says.
    bound: str = last  # What it will say once the latest Bind, which was relayed, is executed.


@dataclass(slots=True)
class Prepared:
    parse: Parse
    word: bytes  # The statement's first word.
    command: Command | None = None
    settings_version: int | None = None  # The session's, as of the server's ParseComplete; None until then.
    watcher: Watcher | None = None  # Of its Parse, until that is answered.
    parsed_after: int | None = None  # The pipeline's count of executions at that time.


class Statements:
    """Prepared statements by name. A forgotten select is only relayed; a command is kept, as its stand-in is inert."""

    def __init__(self) -> None:
        self.by_name: dict[bytes, Prepared] = {}

    def get(self, name: bytes) -> Prepared | None:
        return self.by_name.get(name)

    def remember(self, prepared: Prepared) -> None:
        self.by_name[prepared.parse.name] = prepared
        if len(self.by_name) > _MAX_STATEMENTS:  # DEALLOCATE goes unseen.
            self.forget(next((name for name, each in self.by_name.items() if not each.command), b""))

    def forget(self, name: bytes) -> None:
        self.by_name.pop(name, None)
