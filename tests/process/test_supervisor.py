"""What the supervisor does for every kind of child, shown with a small one that obeys its questions."""

import asyncio
import contextlib
import os
import signal

import pytest

from homeserve.process import child, supervisor
from homeserve.process.executor import ExecutorSpec, SubprocessExecutor
from homeserve.values.errors import HomeserveError, RequestError
from tests.support.engine import in_event_loop, until

ECHO = """
import os, pathlib, time
from homeserve.process.channel import answer_questions

class Echo:
    greeting = "hello"

    def __init__(self, gate):
        while gate.exists():
            time.sleep(0.01)

    def answer(self, question):
        return os.abort() if question == "crash" else question

answer_questions(Echo)
"""


@pytest.fixture
def echo(tmp_path, monkeypatch):
    """Starts the child, which finishes loading only while there is no file named `gate`."""
    (tmp_path / "echo.py").write_text(ECHO)
    monkeypatch.syspath_prepend(tmp_path)

    @contextlib.asynccontextmanager
    async def start(deadline_s=60):
        executor = SubprocessExecutor(ExecutorSpec("echo", "echo", "Echoing", deadline_s), tmp_path / "gate")
        try:
            assert await executor.start() == "hello"
            yield executor
        finally:
            await executor.close()

    return start


async def kill_and_await_successor(worker):
    os.kill(pid := worker.pid, signal.SIGKILL)
    await until(lambda: worker.pid != pid and worker.state == "ready")


@in_event_loop
async def test_a_child_has_its_own_process_group_in_our_session(echo):
    async with echo() as executor:
        pid = executor.worker.pid
        assert (os.getpgid(pid), os.getsid(pid)) == (pid, os.getsid(0))


@in_event_loop
async def test_the_backoff_doubles_until_the_child_has_done_some_work(echo):
    async with echo() as executor:
        for _ in range(2):
            await kill_and_await_successor(executor.worker)
        assert executor.worker._backoff_s == 1
        await executor.ask("work")
        assert executor.worker._backoff_s == 0.25


@in_event_loop
async def test_a_question_is_refused_after_its_third_crash_and_the_next_is_answered(echo):
    async with echo() as executor:
        with pytest.raises(RequestError, match=r"Echoing failed\. The echo was ended by SIGABRT"):
            await executor.ask("crash")
        assert (await executor.ask("next"), executor.worker.restarts) == ("next", supervisor.MOST_STRIKES)


@in_event_loop
async def test_the_deadline_pauses_while_we_freeze_the_child(echo):
    async with echo(deadline_s=0.3) as executor:
        executor.worker.freeze(True)
        asked = asyncio.create_task(executor.ask("later"))
        await asyncio.sleep(1)
        assert (asked.done(), executor.worker.restarts) == (False, 0)
        executor.worker.freeze(False)
        assert await asked == "later"


@in_event_loop
async def test_only_a_child_that_outlives_its_kill_is_reported_as_stuck(echo, monkeypatch):
    monkeypatch.setattr(child, "_DYING_S", -1)
    async with echo() as executor:
        assert not child.Child.describe_stuck()
        executor.worker.sleep()
        assert f"The echo (process {executor.worker.pid}) cannot be killed" in child.Child.describe_stuck()
        await until(lambda: not child.Child.describe_stuck())


@pytest.mark.parametrize("while_loading", [False, True])
@in_event_loop
async def test_a_child_of_another_version_is_refused(echo, while_loading, tmp_path, monkeypatch):
    (source := tmp_path / "part.py").write_text("version = 1")
    monkeypatch.setitem(child._OWN_CODE, source, child._checksum(source))
    async with echo() as executor:
        worker = executor.worker
        (tmp_path / "gate").touch()
        os.kill(first := worker.pid, signal.SIGKILL)
        if while_loading:
            await until(lambda: worker.pid not in (None, first))
        source.write_text("version = 2")
        (tmp_path / "gate").unlink()
        await until(lambda: worker.failure)
        with pytest.raises(RequestError, match=r"upgraded .* Restart it") as caught:
            await executor.ask("anything")
        assert caught.value.status == 503
        with pytest.raises(HomeserveError, match="upgraded"):
            child.call("echo", None, 60)
        source.write_text("version = 1")
        assert await executor.ask("rolled back") == "rolled back"
