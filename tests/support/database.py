"""A fresh database with a proxy of its own in front of it."""

import itertools
from contextlib import ExitStack

from tests.support import comparison
from tests.support.processes import Proxy
from tests.support.wire import Client

FORCE = {"pgwide.mode": "force"}  # As a startup option it survives RESET ALL and DISCARD ALL.
TRACEBACK = "Traceback (most recent call last)"
LOG_LINES_SHOWN = 100

_serial = itertools.count(1)


class Database:
    """Entering creates the database and starts the proxy; leaving removes both.

    `direct` and `proxied` are open sessions of `postgres`. Leaving fails if the proxy logged a traceback:
    it falls back to PostgreSQL on any failure, so a crash need not show in any answer.
    """

    def __init__(self, server, data_dir, *proxy_args, name=None, by_way_of=None):
        self.server = server
        self.name = name or f"test_{next(_serial)}"
        self.url = server.url(self.name, "postgres")
        self.data_dir = data_dir
        self.proxy = Proxy((by_way_of or server).url(self.name, "postgres"), data_dir, *proxy_args)

    def __enter__(self):
        with ExitStack() as self._cleanup:
            self._create()
            self._cleanup.callback(self._drop)
            self._cleanup.enter_context(self.proxy)
            self.direct = self.connect(proxied=False)
            self.proxied = self.connect(**FORCE)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, _type, failure, _traceback):
        self._cleanup.close()
        if failure:
            failure.add_note(f"proxy log:\n{self.log_tail()}")
            return
        log = self.log()
        assert TRACEBACK not in log, f"the proxy logged a traceback:\n{log[log.find(TRACEBACK) :][:10_000]}"

    def connect(self, proxied=True, user="postgres", **options):
        """Another session, closed on leaving. Pass `**FORCE` to have it ignore cost estimates."""
        url = (self.proxy if proxied else self.server).url(self.name, user)
        return self._cleanup.enter_context(Client(url, **options))

    def restart_proxy(self, kill=False):
        """Start the proxy again on the same data directory, and reopen `proxied`."""
        self.proxied.close()
        if kill:
            self.proxy.kill()
        else:
            self.proxy.stop()
        self.proxy.start()
        self.proxied = self.connect(**FORCE)

    def check(self, sql, route="cache", params=(), ordered=False):
        """Assert PostgreSQL's own reply, by this route, however it is asked; see `comparison.check`."""
        __tracebackhide__ = True
        return comparison.check(self.direct, self.proxied, sql, route, params, ordered)

    def log(self):
        return self.proxy.log_path.read_text(encoding="utf-8", errors="replace")

    def log_tail(self):
        return "\n".join(self.log().splitlines()[-LOG_LINES_SHOWN:])

    def _create(self):
        """Use a real collation where the server can: under "C", sorting by bytes would pass for right."""
        with Client(self.server.url()) as admin:
            has_icu = admin.value(
                "SELECT current_setting('server_version_num')::int >= 150000"
                " AND EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu')"
            )
            locale = "LOCALE_PROVIDER icu ICU_LOCALE 'en-US'" if has_icu == "t" else ""
            admin.must(f"CREATE DATABASE {self.name} TEMPLATE template0 ENCODING 'UTF8' {locale}")

    def _drop(self):
        with Client(self.server.url()) as admin:
            admin.must(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")
