"""Servers and proxies for tests. They are the demo's, but start from a copy: initdb and imports take a second each."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from proxy.demo.postgres import ThrowawayServer
from proxy.demo.process import ProxyProcess

# An automatic ANALYZE would move the snapshot, and with it a route, at a moment no test chose.
SETTINGS = {"autovacuum": "off", "jit": "off"}

_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(["proxy.cli.main", "proxy.worker.main", __name__])


class Server(ThrowawayServer):
    """Its cluster is a copy of one that has never run."""

    def __init__(self, settings=None, hba=None, files=None):
        super().__init__(SETTINGS | (settings or {}), hba, files or {})

    def initdb(self):
        subprocess.run(["cp", "-Rp", _template().data_dir, self.data_dir], check=True)  # shutil would lose the owner.


@cache
def _template():
    """Its tether removes it when this process ends."""
    (template := ThrowawayServer()).initdb()
    return template


class Proxy(ProxyProcess):
    """A process of its own that runs `pgwide serve`, forked from one that has only imported it.

    All forks hash strings alike and share resource limits. Where that matters, use a ProxyProcess.
    """

    def spawn(self, arguments, environment):
        with patch.dict(os.environ, environment):  # So that it imports this copy of the code.
            forkserver.ensure_running()
        return _Fork(arguments, environment, self.log_path)


class _Fork:
    """A forked process with the methods of a Popen."""

    def __init__(self, *arguments):
        self._process = _forking.Process(target=_run, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("pgwide", timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _run(arguments, environment, log_path: Path):
    from proxy.cli.main import main

    os.setsid()
    multiprocessing.current_process().daemon = False  # Or it could have no children.
    with log_path.open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["pgwide", *arguments]
    main()
