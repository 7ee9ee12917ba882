import json
from pathlib import Path

from homeserve.loadgen.workload import load_workload
from homeserve.tuning.result import ReplayResult
from tests.release.fields import RELEASE, kept, released


def test_the_released_replay_keeps_every_value():
    saved = released("replay.json")
    assert kept(saved, ReplayResult.model_validate(saved).model_dump(mode="json")) == saved


def test_a_replay_saved_with_a_simulated_demand_keeps_every_value():
    saved = json.loads(Path(__file__).with_name("simulated_replay.json").read_text(encoding="utf-8"))
    assert saved["demand"]["simulated"]
    assert kept(saved, ReplayResult.model_validate(saved).model_dump(mode="json")) == saved


def test_the_released_workload_keeps_every_value():
    written = released("workload.yaml")
    meant = written | {"requests": [written["requests"][0] | {"reply_tokens": [3, 3], "at_s": 0.05}]}
    read = load_workload(str(RELEASE / "workload.yaml")).model_dump(mode="json", by_alias=True)
    assert kept(meant, read) == meant
