import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from homeserve.config.load import load_settings
from homeserve.config.settings import Proof
from homeserve.config.write import draft_config, edit_config
from homeserve.values.errors import HomeserveError

PROOF = Proof(model="a, b: #c", device="cpu", engine="0.30", slots=2, context=4096, date="2026-01-02")
CHANGES = {"model": "/m/new #1.gguf", "limits.slots": 2, "limits.pool": 4096, "proof": PROOF}
OWNERS = """\
# The box in the hall.
model: old.gguf   # the small one
limits:
    context: 8k
    slots: 6  # was 8

# Opened for the kitchen.
listen: {port: 9000}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.yaml"


def test_a_new_file_is_commented_and_means_what_was_asked(tmp_path):
    path = tmp_path / "new" / "config.yaml"
    draft = draft_config(path, {**CHANGES, "memory.headroom_bytes": 2**30})
    assert not path.parent.exists()
    assert "  # Requests generating at once" in draft.text and "headroom_bytes: 1GiB" in draft.text
    assert draft.save() is None
    settings = load_settings(path).settings
    assert settings == draft.settings
    assert (settings.model, settings.proof, settings.memory.headroom_bytes) == (
        CHANGES["model"],
        PROOF,
        2**30,
    )


def test_only_the_changed_lines_move_and_the_old_file_is_kept(path):
    original = OWNERS.replace("\n", "\r\n").encode("utf-16")
    path.write_bytes(original)
    path.chmod(0o640)
    draft = draft_config(path, {"limits.slots": 2, "limits.context": 8192, "limits.pool": None})
    changed = [line for line in draft.diff.splitlines()[2:] if line[0] in "+-"]
    assert changed == ["-    slots: 6  # was 8", "+    slots: 2  # was 8", "+version: 1"]
    backup = draft.save()
    assert backup.read_bytes() == original
    assert path.read_text() == OWNERS.replace("slots: 6", "slots: 2") + "version: 1\n"
    assert {stat.S_IMODE(file.stat().st_mode) for file in (path, backup)} == {0o640}


@pytest.mark.parametrize(
    "text",
    [
        OWNERS,
        "",
        "# only a comment",
        "---\n# only a marker\n",
        "limits:  # mine\n  # slots: 3\nthreads: 3",
        "limits: null\nproof: ~\n",
        "limits: {}\n",
        "limits: {context: 2k, }  # mine\n",
        '{"limits": {"slots": "9"},\n "threads": 3}',
        "aliases:\n- a  # first\n- b\n# last\n",
        "model:\n  old.gguf\nlimits:\n  slots:\n",
        "  threads: 3\n  limits:\n    slots: 0\n",
    ],
)
def test_any_layout_takes_the_changes_and_keeps_its_comments(path, text):
    path.write_text(text)
    draft_config(path, CHANGES).save()
    settings = load_settings(path).settings
    assert (settings.model, settings.limits.slots, settings.limits.pool, settings.proof) == (
        *CHANGES.values(),
    )
    assert all(line.partition("#")[2] in path.read_text() for line in text.splitlines())
    assert draft_config(path, CHANGES).diff == ""


def test_a_proof_can_be_withdrawn(path):
    draft_config(path, CHANGES).save()
    path.write_text(path.read_text() + "# Mine.\nthreads: 3\n")
    draft = draft_config(path, {"proof": None})
    assert draft.text.endswith("proof: null\n# Mine.\nthreads: 3\n")


@pytest.mark.parametrize(
    "text", ["limits: {slots: &n 3}\nthreads: *n\n", "threads: &n 3\nlimits: {slots: *n}\n"]
)
def test_an_edit_that_would_reach_another_setting_is_refused(path, text):
    path.write_text(text)
    with pytest.raises(HomeserveError, match="anchors"):
        draft_config(path, CHANGES)


def test_an_edit_made_since_the_preview_is_not_overwritten(path):
    draft = draft_config(path, CHANGES)
    path.write_text(OWNERS)
    with pytest.raises(HomeserveError, match="changed since"):
        draft.save()
    assert path.read_text() == OWNERS


def test_a_full_disk_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_text(OWNERS)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HomeserveError, match="No space left"):
        draft_config(path, CHANGES).save()
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], OWNERS)


def test_a_linked_config_stays_a_link(path, tmp_path):
    target = tmp_path / "dotfile.yaml"
    target.write_text(OWNERS)
    path.symlink_to(target)
    draft_config(path, CHANGES).save()
    assert path.is_symlink() and "slots: 2" in target.read_text()


@pytest.mark.parametrize(
    "text",
    ["models:\n  search: all-minilm  # small\nthreads: 3\n", "models: {search: all-minilm}  # small\n"],
)
def test_a_model_in_the_short_form_can_be_edited(path, text):
    path.write_text(text)
    draft = draft_config(path, {"aliases": ["find"], "limits.slots": 2}, model="search")
    search = draft.settings.models["search"]
    assert (search.model, search.aliases, search.limits.slots) == ("all-minilm", ("find",), 2)
    assert "# small" in draft.text


LISTED = "aliases:  # names\n  # for the phone\n  - a  # first\n  # for the tablet\n  - b  # second\n# last\n"


@pytest.mark.parametrize(
    ("aliases", "text"),
    [
        (["a", "b", "c: d"], LISTED.replace("# last", "  - 'c: d'\n# last")),
        (["b"], LISTED.replace("  - a  # first\n", "")),
        ([], "aliases: []  # names\n  # for the phone\n  # for the tablet\n# last\n"),
    ],
)
def test_a_list_keeps_its_lines_and_their_comments(path, aliases, text):
    path.write_text(f"version: 1\n{LISTED}")
    draft = draft_config(path, {"aliases": aliases})
    assert (draft.text, list(draft.settings.aliases)) == (f"version: 1\n{text}", aliases)


def test_edits_made_at_the_same_moment_are_all_kept(path):
    def add(name):
        edit_config(path, lambda current: {"aliases": [*current.aliases, name]})

    names = {f"name{number}" for number in range(12)}
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, names))
    assert set(load_settings(path).settings.aliases) == names


def test_of_previews_saved_at_the_same_moment_one_wins_and_the_others_say_so(path):
    drafts = [draft_config(path, {"threads": number}) for number in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        errors = [saving.exception() for saving in [pool.submit(draft.save) for draft in drafts]]
    assert [draft.text for draft, error in zip(drafts, errors, strict=True) if not error] == [
        path.read_text()
    ]
