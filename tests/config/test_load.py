import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.config import paths
from homeserve.config.documents import Document
from homeserve.config.dotted import flatten
from homeserve.config.load import load_settings, resolve
from homeserve.config.settings import DEFAULT_CLASSES, PROFILE_NAMES, Settings
from homeserve.values.errors import ConfigError, UsageError

DOCS = Path(__file__).parents[2] / "docs"
PLAIN = "version: 1\nmodel: /models/küche.gguf\nlimits:\n  slots: 3\n  context: 8192\n"


def test_a_change_is_checked_and_leaves_the_rest_as_it_was():
    before = Settings(limits={"slots": 2}, classes={"voice": {"first_token_s": 1e-7, "pause_s": None}})
    after = before.changed({"limits.context": "8k", "classes.voice.priority": 7, "threads": 3})
    assert (after.limits.slots, after.limits.context, after.threads) == (2, 8192, 3)
    assert after.classes["voice"] == before.classes["voice"].model_copy(update={"priority": 7})
    assert "model" not in after.model_fields_set and before.limits.context is None
    with pytest.raises(ConfigError, match=r"`limits\.slots` is 0: expected at least 1"):
        before.changed({"limits.slots": 0})
    with pytest.raises(ConfigError, match=r"Did you mean `limits\.context`"):
        before.changed({"limits.contxt": 512})


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        path = tmp_path / "config.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(path, overrides).settings

    return load


def test_flags_beat_variables_beat_the_file_beats_its_profile(load, monkeypatch):
    assert load("profile: throughput").limits.slots == 8
    file = "profile: throughput\nlimits: {slots: 6}"
    assert load(file).limits.slots == 6
    monkeypatch.setenv("HOMESERVE_SLOTS", "5")
    assert load(file).limits.slots == 5
    settings = load(file, **{"limits.slots": "3"})
    assert (settings.limits.slots, settings.scheduling.step_aim_s) == (3, None)


def test_every_setting_has_a_variable(load, monkeypatch):
    monkeypatch.setenv("HOMESERVE_PROFILE", "Solo")
    monkeypatch.setenv("HOMESERVE_CLASSES_VOICE_PAUSE_S", "250ms")
    monkeypatch.setenv("HOMESERVE_LISTEN_ALLOWED_HOSTS", "a.example, b.example")
    monkeypatch.setenv("HOMESERVE_PORT", "")
    settings = load("")
    assert (settings.limits.slots, settings.classes["voice"].pause_s) == (1, 0.25)
    assert (settings.listen.allowed_hosts, settings.listen.port) == (("a.example", "b.example"), 11435)


@pytest.mark.parametrize("name", PROFILE_NAMES)
def test_each_profile_loads(load, name):
    assert load(f"profile: {name}").limits.slots == {"solo": 1, "cautious": 2, "throughput": 8}.get(name, 4)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        *(
            PLAIN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        PLAIN.replace("8192", "8k").replace("3", '"3"').replace("1\n", "'1'\n"),
        PLAIN.replace("3", "03"),
        PLAIN.replace("  ", "\t").replace(": ", ":\t"),
        PLAIN.replace(" ", "\xa0"),
        PLAIN.replace("/models/küche.gguf", "“/models/küche.gguf”"),
        f"---\n{PLAIN}listen:\n  # port: 80\n",
    ],
)
def test_config_as_people_save_it(load, content):
    assert load(content) == load(PLAIN)


def test_paths_count_from_the_file_and_flags_from_the_working_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/laptop")
    settings = load("model: ~/a.gguf\nchat_template: chat.jinja")
    assert (settings.model, settings.chat_template) == ("/home/laptop/a.gguf", tmp_path / "chat.jinja")
    assert load("", model="b.gguf").model == str(Path.cwd() / "b.gguf")
    assert load("model: hf:owner/repo/c.gguf").model == "hf:owner/repo/c.gguf"


def test_a_partial_class_merges_over_the_defaults(load):
    classes = load("classes:\n  voice: {first_token_s: 2, reply_tokens: none}\n  chat:\n").classes
    voice = DEFAULT_CLASSES["voice"].model_copy(update={"first_token_s": 2, "reply_tokens": None})
    assert classes == {**DEFAULT_CLASSES, "voice": voice}


@pytest.mark.parametrize(
    ("content", "line", "words"),
    [
        ("model: x\nlimits:\n  contxt: 8k", 3, "Did you mean `limits.context`?"),
        ("slots: 4", 1, "Write `slots:` indented under `limits:`"),
        ("limits.slots: 4", 1, "Write `slots:` indented under `limits:`"),
        ("limits:\n  model: x", 2, "at the top level"),
        ("memory:\n  kv-type: q8_0", 2, "`memory.kv_type`"),
        ("memory:\n  headroom: 1GiB", 2, "`memory.headroom_bytes`"),
        ("classes:\n  vioce: {pause_s: 1}", 2, "`classes.voice`"),
        ("classes:\n  voice:\n    pause: 1", 3, "`classes.voice.pause_s`"),
        ("zzz: 1", 1, "The keys here are version, model"),
        ("limits: {slots:4}", 1, "space after the colon"),
        ("limits: {context: 8,192}", 1, "write the number without one"),
        ("limits: {context: 16,000}", 1, "write the number without one"),
        ("gpu:\n  split: [12.000, 8000]", 2, "expected 12000 or 12,"),
        ("limits:\n  context: 16.000", 2, "is '16.000': expected 16000 or 16,"),
        ("supervision: {idle_sleep_s: 3.600}", 1, "expected 3600 or 3.6,"),
        ("keep_alive: 5m", 1, "Write `idle_sleep_s:` indented under `supervision:`"),
        ("num_ctx: 8192", 1, "Write `context:` indented under `limits:`"),
        ("sampling:\n  num_predict: 99", 2, "`sampling.max_tokens`"),
        ("limits:\n  num_ctx: 8192", 2, "Did you mean `limits.context`?"),
        ("models:\n  coder: {model: x, num_ctx: 8192}", 2, "`models.coder.limits.context`"),
        ("limits:\n  slots: 0", 2, "is 0: expected at least 1"),
        ("limits:\n  slots: true", 2, "expected a whole number"),
        ("limits:\n  slots:", 2, "is empty"),
        ("limits:\n  slots: 2\n  slots: 3", 3, "already set on line 2"),
        ("gpu: {layers: -1}", 1, "a number of layers, or all"),
        ("listen:\n  host: 0.0.0.0:11435", 2, "the port is a setting of its own"),
        ("listen:\n  keyless_addresses:\n    - 10.0.0.1\n    - kitchen", 4, "192.168.1.0/24"),
        ("listen:\n  allowed_origins: chat.example.org", 2, "an origin such as"),
        ("listen:\n  allowed_hosts: *.example.org", 2, "in quotes"),
        ("profile: family", 1, "solo, household, throughput or cautious"),
        ("version: 2", 1, "upgrade"),
        ("model: 'x\nlimits: {}\n", 1, "not valid YAML"),
        ("limits:\n  slots: 2\n\tcontext: 8k", 3, "spaces, not tabs"),
        ("model: a\x07", 1, "control character"),
    ],
)
def test_a_slip_is_named_with_its_file_line_and_fix(load, content, line, words):
    with pytest.raises(ConfigError, match=f"config.yaml, line {line}: .*{re.escape(words)}"):
        load(content)


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    "content",
    [b"GGUF\3\0\0\0", "- a", "model:x", "a: &a [*a]", "[" * 600, "a: !!int x", "? [a]\n: 1", ALIAS_BOMB],
    ids=range(8),
)
def test_what_is_no_config_at_all(load, content):
    with pytest.raises(ConfigError, match=r"config\.yaml"):
        load(content)


KEYS = [key for key, _ in flatten(Settings().model_dump())] + ["limits", "classes", "classes.voice"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)


@given(st.sampled_from(KEYS), VALUES)
def test_any_value_is_refused_clearly_or_gives_settings_that_round_trip(key, value):
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        settings = resolve(Document(Path("/c.yaml"), value, {}), {}, {})
    except ConfigError as error:
        assert key.partition(".")[0] in str(error)
    else:
        assert Settings.model_validate(settings.model_dump()) == settings


@pytest.mark.parametrize("key", KEYS)
def test_no_setting_takes_a_point_that_may_mark_thousands_for_a_fraction(load, key):
    """Unless the thousands are out of its range, or it is text."""

    def read(typed):
        with suppress(ConfigError):
            return load(": {".join(key.split(".")) + f": {typed}" + "}" * key.count("."))

    if key != "gpu.split":  # only the ratio of its numbers counts
        assert not (read("16000") and read("16") and read("16.000") == read("16"))


def test_a_bad_flag_is_a_wrong_call_and_a_bad_variable_a_bad_config(load, monkeypatch):
    with pytest.raises(UsageError, match="--kv-type is 'q3'"):
        load("", **{"memory.kv_type": "q3"})
    monkeypatch.setenv("HOMESERVE_CONTEXT", "lots")
    with pytest.raises(ConfigError, match=r"HOMESERVE_CONTEXT: .*such as 8192 or 8k"):
        load("")


def test_the_named_config_else_the_services_else_the_users(tmp_path):
    assert load_settings().path is None
    for path, state in (
        (paths.user_config_path(), paths.user_state_dir()),
        (paths.system_config_path(), paths.system_state_dir()),
    ):
        path.parent.mkdir(parents=True)
        path.touch()
        loaded = load_settings()
        assert (loaded.path, loaded.state_dir) == (path, state)
        assert str(path) in loaded.source
    with pytest.raises(ConfigError, match="does not exist"):
        load_settings(tmp_path / "mine.yaml")
    assert load_settings(tmp_path / "mine.yaml", missing_ok=True).state_dir == paths.user_state_dir()


def test_the_example_gives_every_setting_at_its_default():
    example = DOCS / "config.example.yaml"
    assert load_settings(example).settings == Settings()
    documented = {key for key, _ in flatten(Document.read(example).data)}
    assert {key for key, _ in flatten(Settings().model_dump(exclude={"classes"}))} <= documented
