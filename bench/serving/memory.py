"""The resident memory of a proxy, summed over its processes. Linux only."""

import re
import time
from pathlib import Path

from proxy.demo.process import ProxyProcess

_SETTLED_BYTES = 256 << 10
_SETTLED_SECONDS, _MAX_SECONDS = 3, 60


def resident_bytes(proxy: ProxyProcess) -> int:
    return sum(_status_bytes(pid, "VmRSS") for pid in (proxy.pid, *proxy.children()))


def peak_resident_bytes(proxy: ProxyProcess) -> int:
    return sum(_status_bytes(pid, "VmHWM") for pid in (proxy.pid, *proxy.children()))


def _status_bytes(pid: int, field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) << 10


def settled_bytes(proxy: ProxyProcess) -> int:
    """Allocators give memory back with a delay, which would hide growth that is measured from too early."""
    latest = resident_bytes(proxy)
    for _ in range(_MAX_SECONDS // _SETTLED_SECONDS):
        time.sleep(_SETTLED_SECONDS)
        earlier, latest = latest, resident_bytes(proxy)
        if abs(latest - earlier) <= _SETTLED_BYTES:
            break
    return latest
