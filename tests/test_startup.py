"""A proxy that cannot start says why in one line."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from proxy.settings import load_settings


def refusal(*args):
    command = [sys.executable, "-m", "proxy", "serve", *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=Path(__file__).parents[1])
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


@pytest.fixture
def port():
    """One that is taken, and on which nothing listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def test_unreachable_upstream(port, tmp_path):
    line = refusal("--upstream", f"postgresql://u:secret@127.0.0.1:{port}/d", "--data-dir", tmp_path)
    assert f"127.0.0.1:{port}" in line
    assert "refused" in line
    assert "secret" not in line


def test_taken_port(server, port, tmp_path):
    assert "in use" in refusal("--upstream", server.url(), "--listen", f"127.0.0.1:{port}", "--data-dir", tmp_path)


def test_second_proxy_on_a_directory(db):
    assert f"another pgwide (process {db.proxy.pid})" in refusal("--upstream", db.url, "--data-dir", db.data_dir)


@pytest.mark.parametrize(("content", "complaint"), [("{", "cannot read"), ('{"format": 2}', "upgrade pgwide")])
def test_definitions_that_cannot_be_read_are_left_alone(server, tmp_path, content, complaint):
    (tmp_path / "caches.json").write_text(content)
    assert complaint in refusal("--upstream", server.url(), "--data-dir", tmp_path)
    assert (tmp_path / "caches.json").read_text() == content


@pytest.mark.parametrize(
    ("option", "value"), [("--listen", "6543"), ("--engine-memory", "lots"), ("--upstream", "mysql://x")]
)
def test_bad_setting(server, option, value):
    assert f"invalid {option[2:]}" in refusal("--upstream", server.url(), option, value)


def test_a_flag_overrides_a_variable_and_a_variable_the_file(tmp_path, monkeypatch):
    config = tmp_path / "pgwide.toml"
    text = '\ufeffupstream = "postgresql://u@file/d"\r\nlisten = "file:1"\r\ndata-dir = "~/x"\r\n'
    config.write_text(text, encoding="utf-8")
    monkeypatch.setenv("PGWIDE_LISTEN", "[::1]:2")
    monkeypatch.setenv("PGWIDE_UPSTREAM", "postgresql://u@variable/d")
    settings = load_settings(config, upstream="postgresql://u@flag:3/d")
    assert (settings.upstream_address, settings.listen) == (("flag", 3), ("::1", 2))
    assert settings.data_dir == Path.home() / "x"


def test_other_files_in_the_data_directory_are_kept(sales):
    (mine := sales.data_dir / "engine").mkdir()
    sales.restart_proxy()
    assert mine.exists()
