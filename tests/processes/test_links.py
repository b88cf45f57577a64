"""A relay waits for the worker only while that is of use. Both ends of the link run here, on one event loop."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from accelerator.interface import Request
from pgwire.errors import notice
from proxy.processes.board import BEAT_SECONDS
from proxy.processes.link import Unanswered
from proxy.processes.messages import Cancel, OnSession, Relayed
from proxy.processes.worker_link import WorkerLink
from proxy.worker.service import Service
from rewriter.refusal import Reason
from store.engine.jobs import Job

ASKED = OnSession(0, False, Request(b"SELECT"))


@pytest.fixture
async def linked():
    """A link to a worker whose accelerator and pulse are the test's to set."""
    pulse, accelerator = SimpleNamespace(silent_seconds=0), SimpleNamespace(store=SimpleNamespace(mentions=b""))
    worker, (near, far) = WorkerLink(pulse), socket.socketpair()
    with near.dup() as handle:
        await asyncio.gather(worker.connect(near), Service(accelerator, None).link_to("relay", far))
        await worker.is_up.wait()
        yield SimpleNamespace(worker=worker, accelerator=accelerator, pulse=pulse)
        handle.shutdown(socket.SHUT_RDWR)
    while worker.is_up.is_set():
        await asyncio.sleep(0)
    await asyncio.sleep(0)


@pytest.mark.parametrize("budget", [0, None])
async def test_an_engine_thread_that_is_stuck_outlasts_neither_a_budget_nor_a_cancel(linked, budget):
    is_released = threading.Event()

    async def answer(client, _):
        job = Job(pool, lambda: nullcontext(SimpleNamespace(interrupt=lambda: None)), lambda _: is_released.wait(30))
        job.started.wait()
        async with client.cancellable(), asyncio.timeout(budget):
            client.tell(notice("begun"))
            await job.result()

    linked.accelerator.answer = answer
    with ThreadPoolExecutor(1) as pool, linked.worker.call(ASKED, 1) as call:
        await call.receive()
        if budget is None:
            call.send(Cancel())
        with pytest.raises(Unanswered):
            await call.receive()
        is_released.set()


async def test_a_stall_is_harmless_while_the_relay_waits_for_postgres(linked):
    async def answer(client, _):
        client.tell(notice("begun"))
        return await client.call.receive()

    linked.accelerator.answer = answer
    with linked.worker.call(ASKED, 1) as call:
        await call.receive()
        linked.pulse.silent_seconds = 2
        await asyncio.sleep(2 * BEAT_SECONDS)
        linked.pulse.silent_seconds = 0
        call.send("replies")
        assert (await call.receive(), call.result) == (None, "replies")


async def test_notes_do_not_pile_up_before_a_call(linked):
    noted = []

    async def answer(*_):
        return len(noted)

    linked.accelerator.answer, linked.accelerator.note_relayed = answer, lambda *note: noted.append(note)
    for _ in range(200):
        linked.worker.offer(Relayed(bytes(100_000), "user", Reason.NO_CACHE, 1))
    assert 0 < await linked.worker.ask(ASKED, 1) < 100
