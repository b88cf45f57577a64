"""Ties a child process to this one, so that even `kill -9` leaves no server behind.

A dead process runs no handler, but the kernel does close its pipes. A small shell waits on one.
"""

import subprocess
from pathlib import Path

# Each line names the process to end, an empty one none; the last line before end-of-file counts.
_WATCHER = """
while read -r line; do pid=$line; done
if [ -n "$pid" ] && kill -s "$1" "$pid"; then
    tries=100
    while [ $((tries -= 1)) -gt 0 ] && kill -0 "$pid"; do sleep 0.1; done
fi
rm -rf "$2"
"""


class Tether:
    """If this process ends before `cut`, signal the held process, then remove `litter`."""

    def __init__(self, signal_name: str, litter: Path) -> None:
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "pgwide-tether", signal_name, litter],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Out of reach of a signal sent to our process group.
        )

    def hold(self, pid: int | None) -> None:
        """Name the process to end. Pass None once it has exited: its number may be reused."""
        assert self._watcher.stdin is not None
        self._watcher.stdin.write(f"{pid or ''}\n".encode())

    def cut(self) -> None:
        self._watcher.kill()
        self._watcher.communicate()
