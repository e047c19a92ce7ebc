"""Background work keeps to a few threads, and never waits for one that cannot come."""

import os
import threading
from functools import partial

import pytest

from resumable_streams.storage.background import Task, call_with_timeout


def test_many_tasks_that_wait_for_tasks_finish_on_few_threads():
    threads, release = set(), threading.Event()

    def leaves(depth):
        threads.add(threading.current_thread())
        assert release.wait(60)
        if not depth:
            return call_with_timeout(lambda: threads.add(threading.current_thread()) or 1, 60)
        return sum(task.result() for task in [Task(partial(leaves, depth - 1), decodes=kind) for kind in (False, True)])

    tasks = [Task(partial(leaves, 3), decodes=number % 2 == 0) for number in range(200)]
    release.set()
    assert [task.result(60) for task in tasks] == [8] * 200
    assert 1 < len(threads) <= 40 + 16 + 16 + 1


@pytest.fixture
def busy_threads():
    release = threading.Event()
    tasks = [Task(partial(release.wait, 60)) for _ in range(100)]
    yield
    release.set()
    assert all(task.result() for task in tasks)


def test_a_result_does_not_wait_behind_work_that_is_stuck(busy_threads):
    assert Task(threading.current_thread).result() is threading.current_thread()


def test_a_forked_child_has_threads_although_its_parents_are_busy(busy_threads):
    if not (child := os.fork()):
        ran = threading.Event()
        Task(ran.set)
        os._exit(0 if ran.wait(30) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_calls_that_hang_do_not_use_up_the_threads():
    release = threading.Event()
    for task in [Task(partial(call_with_timeout, partial(release.wait, 60), 0.01)) for _ in range(40)]:
        with pytest.raises(TimeoutError):
            task.result()
    assert call_with_timeout(lambda: 1, 60) == 1
    release.set()
