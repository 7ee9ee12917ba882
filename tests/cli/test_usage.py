import json
import time
from datetime import date, datetime, timedelta

import pytest

from homeserve.access import KeyStore, Rights
from homeserve.cli.main import main
from homeserve.config import paths
from homeserve.history.store import append_records
from tests.support.records import make_record, make_rejection


@pytest.fixture
def far_from_utc():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("TZ", "XXX-13")
        time.tzset()
        yield
    time.tzset()


def test_use_is_added_up_by_person_and_local_day_across_keys(capsys, far_from_utc, monkeypatch):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    assert "no requests" in run("usage")
    store = KeyStore(paths.user_state_dir())
    for name in ("maya", "webui"):
        store.add(name, Rights())
        store.rotate(name)
    maya, new_maya, webui, new_webui = (key.owner_id for key in store.read())
    today, yesterday = date.today(), date.today() - timedelta(days=1)
    midnight = datetime(today.year, today.month, today.day).timestamp()
    hostile = "webui/[/red]\x1b[2J:smile:"
    records = [
        make_record(owner=maya, owner_label="maya", arrived_at=midnight - 30 * 86_400),
        make_record(owner=maya, owner_label="maya", arrived_at=midnight - 1),
        make_record(owner=maya, owner_label="maya", arrived_at=midnight),
        make_rejection("outside_hours", owner=new_maya, owner_label="maya", arrived_at=midnight + 1),
        make_record(owner=f"{webui}/1", owner_label="webui/Jo", arrived_at=midnight),
        make_record(owner=f"{new_webui}/1", owner_label="webui/Joanna", arrived_at=midnight + 1),
        make_record(owner=f"{new_webui}/2", owner_label=hostile, arrived_at=midnight),
    ]
    append_records(store.path.parent, records, keep=9)

    people = {person["name"]: person for person in json.loads(run("usage --json"))["people"]}
    assert {name: person["total"]["requests"] for name, person in people.items()} == {
        "maya": 3,
        "webui/Joanna": 2,
        hostile: 1,
    }
    assert people["maya"]["days"] == {
        str(yesterday): {"requests": 1, "rejected": 0, "prompt_tokens": 100, "output_tokens": 21},
        str(today): {"requests": 2, "rejected": 1, "prompt_tokens": 100, "output_tokens": 21},
    }
    shown = run("usage --days 1")
    assert "webui/[/red] [2J:smile:" in shown and str(yesterday) not in shown and "keeps only" not in shown
    assert [row["requests"] for row in json.loads(run("key list --json"))["keys"]] == [4, 3]
    monkeypatch.setenv("HOMESERVE_HISTORY_REQUESTS", "7")
    assert "keeps only the last 7 requests" in run("usage --days 40")
