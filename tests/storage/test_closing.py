"""Closing a `ReadAhead` ends the work on its files."""

import os
import threading
import weakref

import pytest

import resumable_streams as rs
from resumable_streams.storage.backends.local import Local
from resumable_streams.storage.background import Abandoned, Task
from resumable_streams.storage.file import File, ReadAhead
from resumable_streams.storage.settings import Shard, Store


@pytest.fixture
def shard(tmp_path):
    (tmp_path / "a").write_bytes(b"content")
    return Shard("a", 7, str(tmp_path / "a"))


def test_its_open_files_and_later_ones_are_closed_and_no_others(shard):
    read_ahead = ReadAhead()
    earlier, other = File(shard, Store(), read_ahead), File(shard, Store(), ReadAhead())
    assert earlier.read(0, 7) == b"content"
    read_ahead.close()
    for file in (earlier, File(shard, Store(), read_ahead)):
        with pytest.raises(Abandoned):
            file.read(0, 7)
    assert other.read(0, 7) == b"content"


def test_a_closed_file_is_not_kept(shard):
    read_ahead = ReadAhead()
    file = File(shard, Store(), read_ahead)
    reference = weakref.ref(file)
    file.close()
    del file
    assert reference() is None


def test_the_wait_before_a_retry_ends(server, monkeypatch):
    server.forced_status = 503
    waiting = threading.Event()
    monkeypatch.setattr("resumable_streams.storage.retry.logger.warning", lambda *_: waiting.set())
    read_ahead = ReadAhead()
    file = File(Shard("a", 7, f"{server.address}/a"), Store(retry=rs.Retry(first_delay=600)), read_ahead)
    task = Task(lambda: file.read(0, 7))
    assert waiting.wait(60)
    read_ahead.close()
    with pytest.raises(Abandoned):
        task.result(60)


def test_a_request_that_fails_after_the_close_is_not_logged(shard, monkeypatch, caplog):
    read_ahead = ReadAhead()

    def interrupted(*_):
        read_ahead.close()
        raise ConnectionResetError

    monkeypatch.setattr(Local, "request", interrupted)
    with pytest.raises(Abandoned):
        File(shard, Store(), read_ahead).read(0, 7)
    assert not caplog.records


def test_a_forked_copy_leaves_the_connections_of_its_parent_alone(shard, monkeypatch):
    read_ahead = ReadAhead()
    file = File(shard, Store(), read_ahead)
    monkeypatch.setattr(Local, "close", lambda _: os._exit(1))
    if not (child := os.fork()):
        read_ahead.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert file.read(0, 7) == b"content"
