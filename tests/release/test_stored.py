"""Files that the release wrote or read mean what they meant."""

import codecs
import csv

import pytest

from tests.release.fields import RELEASE, assert_fields, kept, released
from tests.release.home import MODEL_NAME, write_long_replies

SAVED_AS = {
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8", "utf-8-sig", "cp1252")},
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-16-le", "utf-16-be")},
    **{
        f"{name} with a mark": lambda text, name=name: f"\ufeff{text}".encode(name)
        for name in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    },
    "two marks": lambda text: codecs.BOM_UTF8 * 2 + text.encode(),
    "CR LF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n").encode(),
    "Ctrl-Z": lambda text: text.encode() + b"\x1a",
    "tabs": lambda text: text.replace("  ", "\t").replace(": ", ":\t").encode(),
    "no-break spaces": lambda text: text.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode(),
    "curly quotes": lambda text: text.replace(f"{MODEL_NAME}.gguf", f"“{MODEL_NAME}.gguf”").encode("cp1252"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_the_config_however_it_was_saved(run_json, home, saved_as):
    config = home / "config.yaml"
    config.write_bytes(SAVED_AS[saved_as](config.read_text(encoding="utf-8")))
    shown = run_json("connect", "openai")
    assert (shown["model"], shown["context_tokens"]) == (MODEL_NAME, 8192)
    assert shown["url"] == "http://127.0.0.1:11500"


def test_the_config_sizes_the_same_engine(run_json, home):
    estimate = run_json("estimate")
    wanted = {"slots": 2, "context_tokens": 8192, "pool_tokens": 12288, "sequences": 5, "step_tokens": 256}
    wanted |= {"kv_type": "f32", "threads": 1, "host_cache_bytes": 32 * 1024**2}
    assert kept(wanted, estimate["engine"]) == wanted
    assert estimate["devices"][0]["headroom_bytes"] == 1024**2


def test_keys_and_history(run_json, home):
    listed = released("key-list.json")
    assert kept(listed, run_json("key", "list", "--all")) == listed


def test_adding_a_key_keeps_the_others(run, run_json, home):
    run("key", "add", "new")
    listed = released("key-list.json")["keys"]
    assert kept(listed, run_json("key", "list", "--all")["keys"][:-1]) == listed


def test_a_replay_gives_what_it_gave(run_json, home):
    files = ("--raw", home / "raw.csv", "--report", home / "report.html")
    asked = ("--workload", write_long_replies(home), "--levels", 1, "--context", 512, "--minutes", 0.01)
    assert_fields("replay", run_json("replay", *asked, *files))

    def columns(path):
        with path.open(encoding="utf-8", newline="") as file:
            return next(csv.reader(file))

    before = columns(RELEASE / "raw.csv")
    assert columns(home / "raw.csv")[: len(before)] == before
    assert "<html" in (home / "report.html").read_text(encoding="utf-8")
