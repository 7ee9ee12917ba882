"""What systemd would hear from a real daemon."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.daemon import PATIENCE_S, running_daemon
from tests.support.hub import running_hub

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def script(tmp_path):
    def write(**faults):
        (draft := tmp_path / "draft.json").write_text(json.dumps(faults))
        return draft.replace(tmp_path / "worker.json")

    return write


@pytest.fixture
def under_systemd(systemd, tiny_dense, tmp_path):
    @contextmanager
    def start(worker_script=None, **settings):
        env = systemd.environment | {"WATCHDOG_USEC": "400000", "FAKE_WORKER": str(worker_script)}
        worker = worker_script and "tests.support.fake_worker"
        with running_daemon(tiny_dense, tmp_path, settings, worker, env, wait=False) as daemon:
            yield daemon

    return start


def ask(daemon):
    return daemon.http.post("/v1/chat/completions", json=HELLO)


def test_a_download_is_reported_as_progress(under_systemd, systemd, tiny_dense, monkeypatch):
    with running_hub(monkeypatch) as hub, under_systemd(model=hub.publish(tiny_dense)):
        systemd.wait_for("READY")
    assert systemd.values("STATUS").count("Downloading tiny-dense") == 1


def test_a_whole_life_from_start_to_stop(under_systemd, systemd):
    with under_systemd() as daemon:
        ready_at = systemd.wait_for("READY")
        assert daemon.http.get("/health").status_code == ask(daemon).status_code == 200
        assert "EXTEND_TIMEOUT_USEC" in systemd.messages[0]
        assert daemon.url in systemd.messages[ready_at - 1]["STATUS"]
        systemd.wait_for("WATCHDOG", times=2)

        good = daemon.config_path.read_text()
        daemon.config_path.write_text(good + "limts: 3\n")
        daemon.reload()
        systemd.wait_for("READY", start=systemd.wait_for("RELOADING"))
        refused_at = systemd.wait_for("STATUS", "limts")
        assert ask(daemon).status_code == 200

        daemon.config_path.write_text(good)
        daemon.reload()
        mended_at = systemd.wait_for("STATUS", start=refused_at)
        assert "limts" not in systemd.messages[mended_at - 1]["STATUS"]

        assert daemon.stop() == 0
        systemd.wait_for("STOPPING")


def test_a_reply_outlives_a_reload_and_a_stop(under_systemd, systemd):
    with under_systemd(supervision={"drain_s": PATIENCE_S}) as daemon:
        systemd.wait_for("READY")
        worker = daemon.status()["worker_pid"]
        body = HELLO | {"stream": True, "max_tokens": 40}
        os.kill(worker, signal.SIGSTOP)  # so that the reply is certain to be open throughout
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(daemon.http.post, "/v1/chat/completions", json=body)
            try:
                daemon.wait_for(lambda: daemon.status()["requests"])
                daemon.reload()
                daemon.process.terminate()
                systemd.wait_for("STOPPING")
            finally:
                os.kill(worker, signal.SIGCONT)
        assert re.search(r'"finish_reason": ?"length"', reply.result().text)
        assert daemon.process.wait(PATIENCE_S) == 0


def test_ready_waits_for_a_late_gpu(under_systemd, systemd, script):
    with under_systemd(script(no_gpu=True)) as daemon:
        systemd.wait_for("STATUS", "A GPU is expected")
        assert daemon.http.get("/health").status_code == 503
        assert systemd.values("READY") == []
        script()
        systemd.wait_for("READY")
        assert ask(daemon).status_code == 200


def test_a_lost_gpu_shows_in_the_status_and_does_not_trip_the_watchdog(under_systemd, systemd, script):
    with under_systemd(script(fail_at_step=1)) as daemon:
        systemd.wait_for("READY")
        script(no_gpu=True)
        assert ask(daemon).status_code >= 500
        gone_at = systemd.wait_for("STATUS", "A GPU is expected")
        systemd.wait_for("WATCHDOG", start=gone_at)
        script()
        systemd.wait_for("STATUS", "Serving", start=gone_at)
        assert ask(daemon).status_code == 200


def test_a_sleeping_engine_still_feeds_the_watchdog(under_systemd, systemd):
    with under_systemd(supervision={"idle_sleep_s": 0.2}) as daemon:
        asleep_at = systemd.wait_for("STATUS", "Asleep")
        systemd.wait_for("WATCHDOG", start=asleep_at, times=3)
        assert systemd.values("READY") == ["1"]
        assert daemon.status()["worker_pid"] is None


def test_a_bad_config_exits_78_and_leaves_its_reason(systemd, tmp_path):
    (config := tmp_path / "config.yaml").write_text("version: 1\nlimts: 3\n")
    command = [sys.executable, "-m", "homeserve", "serve", "--config", config]
    result = subprocess.run(command, env=os.environ | systemd.environment, capture_output=True)
    assert result.returncode == 78
    systemd.settle()
    assert "limts" in systemd.values("STATUS")[-1]
    assert systemd.values("READY") == []
