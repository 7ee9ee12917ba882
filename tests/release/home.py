"""A folder as an owner of the release left it, and today's daemon started in it."""

import json
import shutil
import sqlite3
from contextlib import closing, contextmanager

from tests.release.fields import RELEASE, released
from tests.support.daemon import Daemon
from tests.support.shaped import SPACE_TOKEN, Vocabulary, write_shape

MODEL_NAME = "modèle"
# One token is a whole reply, so that a logit bias makes random weights think or call a tool.
THOUGHT = "<think>\nEggs.\n</think>\n\nA frittata."
CALL = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'
VOCABULARY = Vocabulary(control=("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"), added=(THOUGHT, CALL))
THOUGHT_TOKEN, CALL_TOKEN = SPACE_TOKEN + 4, SPACE_TOKEN + 5


def write_model(folder):
    return write_shape("tiny-dense", folder / f"{MODEL_NAME}.gguf", VOCABULARY)


def write_long_replies(folder):
    """A workload whose replies are sure to come in several chunks, so that every figure is measured."""
    kinds = [{"class": name, "prompt_tokens": 8, "reply_tokens": 300} for name in ("voice", "chat")]
    (folder / "long.yaml").write_text(
        json.dumps({"arrivals": "scripted", "requests": [{**kind, "at_s": 0} for kind in kinds]})
    )
    return folder / "long.yaml"


def restore_history(state_dir):
    state_dir.mkdir(exist_ok=True)
    with closing(sqlite3.connect(state_dir / "history.sqlite3")) as database:
        database.executescript((RELEASE / "history.sql").read_text(encoding="utf-8"))


def restore_home(folder, model):
    restore_history(folder / "state")
    shutil.copy(RELEASE / "keys.json", folder / "state")
    for source in (RELEASE / "config.yaml", RELEASE / "template.jinja", model):
        shutil.copy(source, folder)
    return folder


def bearer(name):
    return {"Authorization": f"Bearer {released('secrets.json')[name]}"}


class UpgradedDaemon(Daemon):
    def write_config(self, settings):
        """The release's own file is there already."""


@contextmanager
def upgraded_daemon(folder, model, env=None):
    """Its `http` sends the admin's key."""
    daemon = UpgradedDaemon(model, restore_home(folder, model), env=env, flags=("--port", "0"))
    try:
        daemon.wait_ready()
        daemon.http.headers.update(bearer("admin"))
        yield daemon
    finally:
        daemon.stop()
