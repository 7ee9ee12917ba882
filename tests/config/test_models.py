"""The `models:` setting."""

import pytest
import yaml

from homeserve.config.load import load_settings
from homeserve.config.settings import Limits, Settings
from homeserve.config.units import GIB
from homeserve.config.write import draft_config, remove_entry
from homeserve.values.errors import ConfigError, HomeserveError

HOUSE = """\
model: big.gguf
device: cpu
threads: 3
chat_template: big.jinja
aliases: [llama3]
limits: {slots: 2, context: 16k, queue_length: 7, reply_tokens: 900}
gpu: {layers: 20}
memory: {kv_type: q8_0, headroom_bytes: 1GiB}
classes: {voice: {first_token_s: 2}}
models:
  search: small/search.gguf
  qwen2.5-coder:7b:
    model: hf:Qwen/Coder/coder.gguf
    threads: auto
    limits: {context: 32k, reply_tokens: none}
    gpu:
"""


@pytest.fixture
def load(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_settings(tmp_path / "config.yaml").settings

    return read


def test_a_further_model_shares_the_house_and_not_the_default_models_own_settings(load, tmp_path):
    combined = load(HOUSE)
    default, search, coder = combined.each_model().values()
    assert default == combined.model_copy(update={"models": {}})
    assert (search.model, coder.model) == (str(tmp_path / "small/search.gguf"), "hf:Qwen/Coder/coder.gguf")
    assert (search.device, search.threads, coder.threads) == ("cpu", 3, None)
    assert search.limits == Limits(queue_length=7, reply_tokens=900)
    assert coder.limits == Limits(context=32768, queue_length=7)
    assert (coder.chat_template, coder.aliases, coder.gpu.layers) == (None, (), "all")
    assert (coder.memory.kv_type, coder.memory.headroom_bytes) == ("f16", GIB)
    assert coder.classes["voice"].first_token_s == 2


def test_settings_that_are_written_out_or_changed_mean_the_same(load):
    combined = load(HOUSE)
    assert load(yaml.safe_dump(combined.model_dump(mode="json"))).each_model() == combined.each_model()
    assert combined.changed({"threads": 5}).for_model("search").threads == 5
    assert load("models:\n  # none yet\n") == load("")


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ("{a: {limits: {slots: 1}}}", "`model:` line"),
        ("{a: }", "`models.a` is empty"),
        ("[a.gguf]", "`key: value` lines"),
        ("{a: {model: a.gguf, limits: {slots: 0}}}", "`models.a.limits.slots` is 0"),
        ("{a: {model: a.gguf, modle: b}}", "Did you mean `models.a.model`"),
        ("{a: {model: a.gguf, context: 8k}}", "Did you mean `models.a.limits.context`"),
        ("{a: {model: a.gguf, limits: {body_bytes: 1MiB}}}", "at the top level"),
        ("{a: {model: a.gguf, listen: {port: 1}}}", "at the top level"),
        ("{my model: a.gguf}", "no spaces"),
        ("{a: a.gguf, 'A:latest': b.gguf}", "names both `a` and `A:latest`"),
        ("{a: {model: a.gguf, aliases: [Llama3]}}", "names both the default model and `a`"),
        (str({f"m{n}": "a.gguf" for n in range(17)}), "at most 16"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, models, words):
    with pytest.raises(ConfigError, match="line 2") as caught:
        load(f"aliases: llama3\nmodels: {models}\n")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "name", ["coder", "qwen2.5-coder:7b", "hf.co/Owner/Repo-GGUF:Q4_K_M", "3.50", "null"]
)
@pytest.mark.parametrize(
    "models", ["", "models:\n  # none yet\n", "models: {}\n", "models:\n  old: /old.gguf # stays\n"]
)
def test_adding_a_model_keeps_the_rest_of_the_file(tmp_path, name, models):
    path = tmp_path / "config.yaml"
    path.write_text(f"# Ours.\nversion: 1\n{models}threads: 2 # by hand\n")
    draft = draft_config(path, {"model": "/new.gguf", "limits.slots": 1}, model=name)
    added = draft.settings.for_model(name)
    assert (added.model, added.limits.slots, added.threads) == ("/new.gguf", 1, 2)
    assert draft.settings.limits == Settings().limits
    assert all(line in draft.text for line in path.read_text().splitlines() if line != "models: {}")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("models:\n  x.1: a # goes\n  # Of b.\n  b: b # stays\n", "models:\n  # Of b.\n  b: b # stays\n"),
        (
            "models:\n  x.1:\n    model: a\n    # goes\n    system: |\n      Hi\n# Next.\n",
            "models:\n# Next.\n",
        ),
        ("models:\n  b: b\n  'x.1': {model: a,\n    aliases: c}", "models:\n  b: b\n"),
        ("models: {x.1: a, b: b} # stays\n", "models: {b: b} # stays\n"),
        ("models: {b: b, x.1: {model: a}}\n", "models: {b: b}\n"),
        ("models: {x.1: a}\n", "models: {}\n"),
    ],
)
def test_removing_a_model_keeps_the_rest_of_the_file(tmp_path, before, after):
    (path := tmp_path / "config.yaml").write_text(f"# Ours.\nthreads: 2 # by hand\n{before}")
    remove_entry(path, "x.1", {})
    assert path.read_text() == f"# Ours.\nthreads: 2 # by hand\n{after}"


def test_a_model_that_an_anchor_refers_to_is_not_removed(tmp_path):
    (path := tmp_path / "config.yaml").write_text(text := "models:\n  a: &first {model: a}\n  b: *first\n")
    with pytest.raises(HomeserveError, match="anchors"):
        remove_entry(path, "a", {})
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("written", "read"), [('["\\n", " Q:"]', ("\n", " Q:")), ("Well, no", ("Well, no",))]
)
def test_stop_strings_keep_their_spaces_and_commas(load, written, read):
    assert load(f"sampling:\n  stop: {written}\n").sampling.stop == read
