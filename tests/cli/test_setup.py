import json
import subprocess
import sys

import psutil
import pytest
import yaml

from homeserve.cli import setup
from homeserve.cli.main import main
from homeserve.setup import decisions
from homeserve.tuning.launcher import free_port
from homeserve.tuning.objective import ReplayOptions
from tests.support import boxes
from tests.support.daemon import running_daemon

SMALL = ["--threads", "1", "--context", "512", "--minutes", "0.02"]


def test_yes_saves_proven_limits_and_only_warns_of_missed_targets(tmp_path, tiny_dense, capsys):
    config = tmp_path / "config.yaml"
    impossible = {name: {"first_token_s": 0.000001} for name in ("voice", "chat", "code", "document")}
    before = f"# Mine.\n{yaml.safe_dump({'version': 1, 'device': 'cpu', 'classes': impossible})}"
    config.write_text(before)
    assert main(["setup", "--yes", "--model", str(tiny_dense), "--config", str(config), *SMALL]) == 0
    saved = yaml.safe_load(config.read_text())
    assert (saved["model"], saved["classes"]) == (str(tiny_dense), impossible)
    assert saved["proof"]["context"] == saved["limits"]["context"] == 512
    assert config.with_suffix(".yaml.bak").read_text() == before
    assert "Warning: This box misses the latency targets" in capsys.readouterr().err


def test_a_quick_yes_says_that_its_limits_are_unproven(tmp_path, tiny_dense, capsys, monkeypatch):
    monkeypatch.setenv("HOMESERVE_DEVICE", "cpu")
    monkeypatch.setattr(setup, "ReplayOptions", lambda **given: ReplayOptions(levels=(1,), **given))
    config = tmp_path / "new" / "config.yaml"
    arguments = ["--quick", "--profile", "solo", "--model", str(tiny_dense), "--config", str(config)]
    assert main(["setup", "--yes", *arguments, *SMALL]) == 0
    saved = yaml.safe_load(config.read_text())
    assert (saved["profile"], saved["device"], saved["limits"]["slots"]) == ("solo", "cpu", 1)
    assert "proof" not in saved
    assert "Warning: The limits are unproven" in capsys.readouterr().err


def test_yes_keeps_the_owners_limits_lets_people_in_and_hears_an_answer(
    tmp_path, tiny_dense, capsys, monkeypatch
):
    monkeypatch.setattr(setup, "ReplayOptions", lambda **given: ReplayOptions(levels=(1,), **given))
    limits = {"slots": 1, "context": 512, "pool": 768}
    with running_daemon(tiny_dense, tmp_path, {"limits": limits, "listen": {"port": free_port()}}) as daemon:
        monkeypatch.setenv("HOMESERVE_STATE_DIR", str(daemon.state_dir))
        answers = ["--use", "voice", "--invite", "maya", "--app", "karakeep", "--start", "reload"]
        arguments = ["--quick", "--minutes", "0.02", "--config", str(daemon.config_path), *answers]
        assert main(["setup", "--yes", *arguments]) == 0
    said = capsys.readouterr().out
    assert f"{daemon.url}/chat#key=hs-" in said
    assert f"OPENAI_BASE_URL={daemon.url}/v1\n  OPENAI_API_KEY=hs-" in said
    assert "to the key of maya" in said
    assert yaml.safe_load(daemon.config_path.read_text())["limits"].items() >= limits.items()


def test_prove_proves_a_hand_tuned_config_as_it_stands(tmp_path, tiny_hybrid, tiny_dense, capsys):
    config = tmp_path / "config.yaml"
    before = (
        f"version: 1\nmodel: {tiny_hybrid}\ndevice: cpu\nthreads: 1\nmemory: {{headroom_bytes: 0}}\n"
        "limits:\n  slots: 3\n  context: 1k\n  pool: 2k  # tuned by hand\n"
        f"models:\n  small: {{model: {tiny_dense}, limits: {{slots: 1, context: 256}}}}\n"
    )
    config.write_text(before)

    def proof_finding():
        capsys.readouterr()
        main(["doctor", "--config", str(config), "--port", "0", "--json"])
        return next(
            each for each in json.loads(capsys.readouterr().out)["findings"] if each["check"] == "proof"
        )

    # On a stalling machine the replies may not overlap, which proves nothing.
    assert any(main(["setup", "--prove", "--config", str(config)]) == 0 for _ in range(3))
    assert "Proven: 3 slots × 1,024 tokens in a pool of 2,048" in capsys.readouterr().out
    assert config.read_text().startswith(before)
    assert list(yaml.safe_load(config.read_text())["proof"]["models"]) == ["small"]
    assert proof_finding()["level"] == "ok"
    config.write_text(config.read_text().replace("pool: 2k", "pool: 3k"))
    assert "`limits.pool` was 2,048 and is now 3,072" in proof_finding()["message"]


def test_an_interrupted_yes_saves_nothing_and_leaves_no_process(tmp_path, tiny_dense, monkeypatch):
    monkeypatch.setenv("HOMESERVE_DEVICE", "cpu")
    arguments = ["setup", "--yes", "--threads", "1", "--model", tiny_dense, "--config", tmp_path / "c.yaml"]
    with subprocess.Popen([sys.executable, "-m", "homeserve", *arguments], stderr=subprocess.PIPE) as run:
        assert any(b"Loading the model" in line for line in run.stderr)
        while not (started := psutil.Process(run.pid).children(recursive=True)):
            assert run.poll() is None
        run.terminate()
        assert b"Nothing was saved" in run.stderr.read()
    assert run.returncode == 130
    assert not psutil.wait_procs(started, timeout=60)[1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ([], 2, "needs a terminal"),
        (["--prove"], 1, "to prove"),
        (["--prove", "--context", "4k"], 2, "as it stands"),
        (["--yes", "--minutes", "nan"], 2, "--minutes is nan"),
        (["--prove", "--invite", "maya"], 2, "as it stands"),
        (["--start", "user"], 2, "goes with --yes"),
        (["--yes", "--use", "chat,games"], 2, "voice, chat, documents"),
        (["--yes", "--app", "home-asistant"], 2, "Did you mean home-assistant?"),
        (["--yes", "--invite", "7up"], 2, "cannot name a key"),
        (["--yes", "--reach", "network"], 2, "everyone needs a key"),
        (["--yes", "--start", "system"], 1, "not running systemd"),
        (["--yes", "--start", "reload"], 1, "nothing to reload"),
        (["--yes", "--profile", "fast"], 2, "household"),
        (["--yes", "--model", "/no/such.gguf"], 1, "/no/such.gguf"),
        (["--yes", "--config", f"{__file__}/config.yaml"], 1, "Cannot save"),
    ],
)
def test_bad_calls_are_refused_before_any_replay(arguments, code, words, capsys, monkeypatch):
    monkeypatch.setenv("HOMESERVE_DEVICE", "cpu")
    monkeypatch.delattr(decisions, "Tuning")
    assert main(["setup", *arguments]) == code
    assert words in capsys.readouterr().err


def test_yes_does_not_fall_back_to_the_cpu_unasked(capsys, monkeypatch):
    monkeypatch.setattr(setup, "read_machine", lambda: boxes.box(boxes.card(), backends=()))
    assert main(["setup", "--yes"]) == 1
    assert "homeserve engine install cuda" in capsys.readouterr().err
