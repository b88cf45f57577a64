"""The worker's end of its links: it carries out what the relays and the status page ask."""

import asyncio
import socket
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from accelerator.accelerator import Accelerator, Declined
from accelerator.session.wrappers import split, unwrap
from proxy.processes.link import Call, Link
from proxy.processes.messages import (
    CachesChanged,
    Closed,
    DescribeStore,
    OnSession,
    ParseCommands,
    Relayed,
    RunCommand,
    Split,
    Timed,
    Unwrap,
)
from proxy.worker.command_syntax import parse_commands
from proxy.worker.commands import CommandRunner
from proxy.worker.remote_client import RemoteClient
from proxy.worker.reporter import Reporter
from store.replication.options import Options

_Clients = dict[int, RemoteClient]  # Of one relay, by their sessions' numbers.
_STUCK_SECONDS = 0.5


class Service:
    def __init__(self, accelerator: Accelerator, options: Options) -> None:
        self._accelerator, self._options = accelerator, options
        self._links: set[Link] = set()
        accelerator.store.on_change = self._announce

    async def link_to(self, _kind: str, end: socket.socket) -> None:
        link, clients = Link(), _Clients()
        link.on_note, link.on_call = partial(self._on_note, clients), partial(self._on_call, clients)
        link.on_close = partial(self._links.discard, link)
        self._links.add(link)
        await link.connect(end)
        link.notify(CachesChanged(self._accelerator.store.mentions))

    def _announce(self) -> None:
        for link in self._links:
            link.notify(CachesChanged(self._accelerator.store.mentions))

    def _on_note(self, clients: _Clients, note: Timed | Relayed | Closed) -> None:
        match note:
            case Timed(session, seconds):
                if (client := clients.get(session)) and client.on_answered:
                    client.on_answered(seconds)
            case Relayed(sql, user, reason, seconds):
                self._accelerator.note_relayed(sql, user, reason, seconds)
            case Closed(session):
                clients.pop(session, None)

    def _on_call(self, clients: _Clients, request: object, call: Call) -> Coroutine[Any, Any, object]:
        if not isinstance(request, OnSession):
            return self._without_session(request)
        client = clients.get(request.session)
        if client is None or client.call:  # An abandoned call is still ending, and must not reach this one's relay.
            client = clients[request.session] = RemoteClient()
        client.begin(call, request.in_transaction)
        return self._on_session(client, request)

    async def _on_session(self, client: RemoteClient, asked: OnSession) -> object:
        try:
            if isinstance(asked.request, RunCommand):
                return await CommandRunner(client, self._accelerator, asked.request).run()
            with _given_up_if_stuck():
                outcome = await self._accelerator.answer(client, asked.request)
            if not isinstance(outcome, Declined):
                return outcome
            client.on_answered = outcome.on_answered
            return outcome.pass_through
        finally:
            client.call = None

    async def _without_session(self, request: object) -> object:
        match request:
            case Split(sql, in_transaction):
                return await asyncio.to_thread(split, sql, in_transaction=in_transaction)
            case Unwrap(sql):
                return await asyncio.to_thread(unwrap, sql)
            case ParseCommands(sql):
                return [command.verb for command in parse_commands(sql)]
        assert isinstance(request, DescribeStore)
        return await self._reporter.report()

    @cached_property
    def _reporter(self) -> Reporter:
        return Reporter(self._accelerator, self._options)


@contextmanager
def _given_up_if_stuck() -> Iterator[None]:
    """Cancel this task again if it outlasts a cancel, as by its budget. Its relay then does without the worker.

    A cancelled statement waits for its engine thread to stop. One that is stuck never does, and the pulse goes on.
    """
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    timer: asyncio.TimerHandle

    def check(was_cancelled: bool) -> None:
        nonlocal timer
        assert task
        if was_cancelled and task.cancelling():
            task.cancel()
        timer = loop.call_later(_STUCK_SECONDS, check, task.cancelling() > 0)

    timer = loop.call_later(_STUCK_SECONDS, check, False)
    try:
        yield
    finally:
        timer.cancel()
