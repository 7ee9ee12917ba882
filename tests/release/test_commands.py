"""Commands, flags, the words that they take, variables, and what `--json` prints without a daemon."""

import json
import socket
import subprocess
import sys

import pytest

from tests.release.fields import assert_fields, released
from tests.release.home import MODEL_NAME
from tests.support.daemon import ROOT
from tests.support.hub import running_hub

APPS = ("home-assistant", "open-webui", "paperless", "karakeep", "openai", "ollama")
WORKLOADS = "burst household long-among-short long-answers one-short several-at-once worst-case recorded"
WORDS = {
    "HOMESERVE_PROFILE": "solo household throughput cautious",
    "HOMESERVE_BATCHING": "continuous static",
    "HOMESERVE_KV_TYPE": "f32 f16 bf16 q8_0 q5_1 q5_0 q4_1 q4_0",
    "HOMESERVE_DEVICE": "auto cpu 0,1",
    "HOMESERVE_CONTEXT": "auto 8192 8,192 8k",
    "HOMESERVE_GPU_LAYERS": "all 0",
    "HOMESERVE_MEMORY_HOST_CACHE_BYTES": "auto 12GiB 12G 12GB 1024",
    "HOMESERVE_SUPERVISION_IDLE_SLEEP_S": "off none never 30 500ms 30s 10m 2h",
    "HOMESERVE_SCHEDULING_BACKGROUND_SHARE": "0.2 20%",
}


@pytest.mark.parametrize("command", released("flags.yaml"))
def test_flags(run, command):
    """Help comes only once every flag has been parsed. One that takes a value is listed as `--flag=`."""
    listed = released("flags.yaml")[command]
    with_values = [f"{flag}1" for flag in listed if flag.endswith("=")]
    for flags in (with_values, *([flag] for flag in listed if not flag.endswith("="))):
        assert f"homeserve {command}" in run(*command.split(), "--help", *flags).out
    run(*command.split(), "--help", "--no-such-flag", code=2)


def test_the_programs_own_flags(run):
    for flag in ("--version", "-V"):
        assert run(flag).out.startswith("homeserve ")
    for words in ("--help", "-h", "help", "help serve"):
        assert "serve" in run(*words.split()).out


def test_make_targets():
    subprocess.run(["make", "-n", "help", "install", "run", "setup", "lint", "test"], cwd=ROOT, check=True)


def test_the_words_that_flags_take(run, home):
    for command in ("top", "setup"):
        for theme in ("dark", "light"):
            assert "terminal" in run(command, "--theme", theme, code=2).err
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for flag, words in {"--workload": WORKLOADS, "--arrivals": "closed timed waves"}.items():
            for word in words.split():
                assert url in run("replay", "--url", url, flag, word, code=1).err


@pytest.mark.parametrize("variable", WORDS)
def test_the_words_that_settings_take(run, monkeypatch, variable):
    for word in WORDS[variable].split():
        monkeypatch.setenv(variable, word)
        run("service", "check")


def test_each_checked_setting_has_its_variable(run, monkeypatch):
    """A variable that is no longer read would be ignored, not refused."""
    for variable in released("variables.yaml"):
        with monkeypatch.context() as patch:
            patch.setenv(variable, "not / valid")
            assert variable in run("service", "check", code=78).err


def test_the_variables_of_free_text(run, run_json, model, monkeypatch):
    """`test_a_stop` has HOMESERVE_ALIASES, which only a running daemon shows."""
    monkeypatch.setenv("HOMESERVE_MODEL", str(model))
    assert run_json("connect", "openai")["model"] == MODEL_NAME
    monkeypatch.setenv("HOMESERVE_DEVICE", "cpu")
    monkeypatch.setenv("HOMESERVE_CHAT_TEMPLATE", "/no/such/template.jinja")
    monkeypatch.setenv("HOMESERVE_PORT", "0")
    serve = [sys.executable, "-m", "homeserve", "serve"]
    ended = subprocess.run(serve, capture_output=True, text=True, timeout=90)
    assert (ended.returncode, "/no/such/template.jinja" in ended.stderr) == (78, True)


def test_where_config_and_keys_are_looked_for(run, monkeypatch, tmp_path):
    """Each place beats those before it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))
    for variable, value, config, state in (
        ("XDG_CONFIG_HOME", "xdg", "xdg/homeserve/config.yaml", "xdg-state/homeserve"),
        ("HOMESERVE_SYSTEM_ROOT", "root", "root/etc/homeserve/config.yaml", "root/var/lib/homeserve"),
        ("HOMESERVE_STATE_DIR", "state", "root/etc/homeserve/config.yaml", "state"),
        ("HOMESERVE_CONFIG", "mine.yaml", "mine.yaml", "state"),
    ):
        monkeypatch.setenv(variable, str(tmp_path / value))
        (tmp_path / config).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / config).write_text("version: 1\n")
        assert str(tmp_path / config) in run("key", "add", variable).err
        assert variable in (tmp_path / state / "keys.json").read_text()


@pytest.mark.parametrize(
    ("variable", "place"),
    [
        ("HOMESERVE_MODELS_DIR", "acme/tiny/found.gguf"),
        ("XDG_DATA_HOME", "homeserve/models/acme/tiny/found.gguf"),
        ("XDG_CACHE_HOME", "llama.cpp/found.gguf"),
        ("HF_HOME", "hub/models--acme--tiny/snapshots/1/found.gguf"),
        ("HF_HUB_CACHE", "models--acme--tiny/snapshots/1/found.gguf"),
        ("LLAMA_CACHE", "found.gguf"),
        ("OLLAMA_MODELS", "blobs/sha256-aa"),
    ],
)
def test_where_models_are_looked_for(run_json, model, monkeypatch, tmp_path, variable, place):
    for name in ("HF_HUB_CACHE", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:aa"}
    manifest = tmp_path / "manifests/registry.ollama.ai/library/found/latest"
    for path, content in {
        tmp_path / place: model.read_bytes(),
        manifest: json.dumps({"layers": [layer]}).encode(),
    }.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    listing = run_json("estimate", "--list")
    assert str(tmp_path / place) in [found["path"] for found in listing["models"]]
    assert_fields("estimate --list", listing)


@pytest.mark.parametrize(
    ("variable", "file"),
    [
        ("HF_TOKEN", None),
        ("HUGGING_FACE_HUB_TOKEN", None),
        ("HF_TOKEN_PATH", ""),
        ("HF_HOME", "token"),
        ("XDG_CACHE_HOME", "huggingface/token"),
    ],
)
def test_the_hubs_variables(run, model, monkeypatch, tmp_path, variable, file):
    with running_hub(monkeypatch) as hub:
        hub.token = "hf_gated"
        monkeypatch.setenv("HOMESERVE_MODEL", hub.publish(model, "gated.gguf"))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(variable, hub.token if file is None else str(tmp_path / "place"))
        if file is not None:
            (tmp_path / "place" / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "place" / file).write_text(f"{hub.token}\n")
        assert "gated" in run("connect", "openai").out


def test_the_hub_can_be_forbidden(run, model, monkeypatch):
    with running_hub(monkeypatch) as hub:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        run("estimate", hub.publish(model), code=1)
    assert hub.requests == 0


def test_key(run, run_json, home):
    rights = "--class chat --highest-class voice --weight 2.5 --max-concurrent 3 --admin --front-end"
    assert_fields("key add", run_json("key", "add", "all", *rights.split()), run_json("key", "add", "none"))
    assert run("key", "add", "plain").out.startswith("hs-")
    run("key", "revoke", "plain")
    assert_fields("key list", run_json("key", "list", "--all"))


def test_connect(run_json, home):
    (home / "state/keys.json").unlink()
    for app in APPS:
        assert_fields("connect", run_json("connect", app, "--new-key"))


def test_estimate(run_json, home):
    too_large = "--layers 80 --kv-heads 8 --head-dim 128 --weights 8GiB --vram 12GiB --context 32k --pool 64k"
    (home / "plain.yaml").write_text("version: 1\n")
    typed = run_json("estimate", "--config", home / "plain.yaml", *too_large.split(), code=1)
    assert_fields("estimate", run_json("estimate", home / f"{MODEL_NAME}.gguf"), typed)


def test_simulate(run_json):
    assert_fields("simulate", run_json("simulate", 4, 1, 2, "--slots", 2))


def test_service_print(run, home):
    assert "serve --config" in run("service", "print", "--user").out
