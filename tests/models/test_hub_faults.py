"""A hub that is busy, refuses, or changes under a download."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from homeserve.models import download
from homeserve.models.errors import HubUnreachableError, ModelError
from homeserve.models.hub import Hub
from homeserve.models.locate import fetch_model, inspect_model
from homeserve.models.reference import parse_reference

LIMITED = (429, {"RateLimit": '"resolvers";r=0;t=240'})


@pytest.fixture(autouse=True)
def slept_s(monkeypatch):
    seconds = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=seconds.append, monotonic=time.monotonic))
    return seconds


def with_last_byte_changed(path, folder):
    folder.mkdir(exist_ok=True)
    (changed := folder / path.name).write_bytes(path.read_bytes()[:-1] + b"!")
    return changed


@pytest.mark.parametrize("refusal", [LIMITED, (429, {"Retry-After": 240})])
def test_a_rate_limit_is_waited_out_in_sight(hub, tiny_dense, slept_s, refusal):
    reference, labels = hub.publish(tiny_dense), set()
    hub.refusals, hub.drop_after_bytes = [refusal], 300_000

    def limit_again_midway(label, done_bytes, total_bytes):
        labels.add(label)
        if total_bytes and done_bytes == hub.drop_after_bytes:
            hub.refusals.append(refusal)

    assert fetch_model(reference, limit_again_midway).read_bytes() == tiny_dense.read_bytes()
    assert sum(slept_s) == 2 * 241 and max(slept_s) == 1
    assert any("after a rate limit" in label for label in labels)


def test_a_look_that_cannot_show_a_wait_says_when_to_come_back(hub, tiny_dense, slept_s, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.refusals = [LIMITED]

    with pytest.raises(HubUnreachableError, match=r"limiting.*Try again in 4.*HF_TOKEN"):
        inspect_model(hub.publish(tiny_dense))
    assert not slept_s


def test_a_wait_of_hours_is_an_error(hub, tiny_dense, slept_s):
    hub.refusals = [(429, {"Retry-After": 86400})]

    with pytest.raises(HubUnreachableError, match="HTTP 429"):
        fetch_model(hub.publish(tiny_dense))
    assert not slept_s


def test_a_passing_fault_is_retried_for_lists_and_headers(hub, tiny_dense):
    hub.publish(tiny_dense)
    hub.refusals, hub.storage_refusals = [(502,), (408,)], [(403,), (500,)]

    assert inspect_model("acme/tiny").name == "tiny-dense"


@pytest.mark.parametrize(
    ("refusal", "words", "blames_spelling"),
    [
        ((401, {"X-Error-Code": "RepoNotFound"}), "no repository acme/tiny", True),
        ((404, {"X-Error-Code": "RepoNotFound"}), "no repository acme/tiny", True),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated. Accept its terms", False),
        ((404, {"X-Error-Code": "RevisionNotFound"}), "no such revision", False),
        ((403, {"X-Error-Message": "Access is disabled."}), "403: Access is disabled", False),
        ((403,), "A proxy or mirror", False),
    ],
)
def test_a_refusal_names_its_cause_and_is_final(hub, tiny_dense, refusal, words, blames_spelling):
    hub.refusals = [refusal]

    with pytest.raises(ModelError, match=words) as raised:
        fetch_model(hub.publish(tiny_dense))
    assert ("spelling" in str(raised.value)) == blames_spelling and hub.requests == 1


@pytest.mark.parametrize("status", [403, 404])
def test_a_storage_host_that_refuses_is_not_the_owners_fault(hub, tiny_dense, status):
    hub.storage_refusals = [(status,)] * 9

    with pytest.raises(HubUnreachableError, match=f"storage at 127.0.0.1 answered HTTP {status}"):
        fetch_model(hub.publish(tiny_dense))


def test_a_files_size_is_learned_without_asking_its_storage(hub, tiny_dense):
    hub.storage_refusals = [(403,)] * 9  # as where an address is signed for GET alone

    with closing(Hub()) as client:
        assert client.open(parse_reference(hub.publish(tiny_dense))).size_bytes == tiny_dense.stat().st_size


def test_an_upload_in_mid_download_changes_nothing(hub, shards, tmp_path):
    reference, uploaded = min(map(hub.publish, shards)), []
    hub.drop_after_bytes = 270_000

    def upload_anew(label, done_bytes, total_bytes):
        if done_bytes and not uploaded:
            uploaded.extend(hub.publish(with_last_byte_changed(s, tmp_path / "new")) for s in shards)

    first = fetch_model(reference, upload_anew)

    assert uploaded and all(first.with_name(s.name).read_bytes() == s.read_bytes() for s in shards)


def test_shards_fetched_on_different_days_are_of_one_upload(hub, shards, tmp_path):
    reference = min(map(hub.publish, shards))
    fetch_model(reference).unlink()  # as if the first shard, which comes last, had never arrived
    hub.publish(new := with_last_byte_changed(shards[2], tmp_path / "new"))
    kept = fetch_model(reference).with_name(shards[1].name)

    assert kept.with_name(new.name).read_bytes() == new.read_bytes()
    assert kept.read_bytes() == shards[1].read_bytes()
