import errno
import shutil
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from homeserve.config import paths
from homeserve.models import download
from homeserve.models.errors import HubUnreachableError, ModelError
from homeserve.models.header import read_header
from homeserve.models.locate import dry_run_file, fetch_model, inspect_model, local_path
from homeserve.models.progress import terminal_progress
from tests.support.shaped import Vocabulary, write_shape


def downloaded(pattern="*.gguf"):
    return list(paths.models_dir().rglob(pattern))


def interrupt(reference):
    """Stop a download halfway, as Ctrl-C would, and return how many bytes it kept."""

    def stop_halfway(label, done_bytes, total_bytes):
        if done_bytes > total_bytes / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch_model(reference, stop_halfway)
    return sum(path.stat().st_size for path in downloaded("*.gguf*"))


def test_a_remote_model_is_sized_from_its_headers_alone(hub, tmp_path):
    first = write_shape("llama-3.1-8b", tmp_path / "big.gguf", shard_tensors=200)
    references = [hub.publish(path, f"Q8 0/{path.name}") for path in sorted(tmp_path.glob("big-*"))]

    model = inspect_model(references[1])

    assert (model.name, model.path) == ("big", None)
    assert model.header.tensors == read_header(first).tensors
    assert model.file_bytes == sum(path.stat().st_size for path in tmp_path.glob("big-*")) > 8e9
    assert hub.sent_bytes < 1e6 and not downloaded()
    with dry_run_file(model) as header_only:
        assert read_header(header_only) == read_header(first)


def test_a_download_reports_progress_and_then_needs_no_network(hub, tiny_dense):
    reference, seen = hub.publish(tiny_dense), []

    path = fetch_model(reference, lambda label, done, total: seen.append((done, total)))
    requests = hub.requests

    size_bytes = tiny_dense.stat().st_size
    assert path.read_bytes() == tiny_dense.read_bytes()
    assert (seen[0], seen[-1]) == ((0, size_bytes), (size_bytes, size_bytes)) and seen == sorted(seen)
    assert fetch_model(reference) == inspect_model(reference).path == path
    assert hub.requests == requests


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_an_interrupted_download_never_looks_whole_and_resumes(hub, tiny_dense, honours_ranges):
    reference, seen = hub.publish(tiny_dense), []
    hub.honours_ranges = honours_ranges
    kept_bytes = interrupt(reference)
    assert kept_bytes and not downloaded() and local_path(reference) is None

    path = fetch_model(reference, lambda label, done, total: seen.append(done))

    assert seen[0] == kept_bytes
    assert path.read_bytes() == tiny_dense.read_bytes() and not downloaded("*.part")


def test_a_file_replaced_on_the_hub_is_not_spliced_onto_the_old_half(hub, tiny_dense, tiny_window):
    interrupt(hub.publish(tiny_dense, "m.gguf"))

    assert fetch_model(hub.publish(tiny_window, "m.gguf")).read_bytes() == tiny_window.read_bytes()
    assert not downloaded("*.part")


def test_dropped_connections_are_resumed(hub, tiny_dense):
    hub.drop_after_bytes = 270_000

    assert fetch_model(hub.publish(tiny_dense)).read_bytes() == tiny_dense.read_bytes()


def test_a_hub_that_goes_down_midway_costs_nothing(hub, tiny_dense):
    hub.drop_after_bytes = 270_000

    def go_down(label, done_bytes, total_bytes):
        hub.status = 503 if done_bytes else hub.status

    with pytest.raises(HubUnreachableError, match=r"HTTP 503.*will resume"):
        fetch_model(hub.publish(tiny_dense), go_down)
    assert [path.stat().st_size for path in downloaded("*.gguf*")] == [270_000]


def test_a_corrupt_download_is_discarded(hub, tiny_dense):
    reference = hub.publish(tiny_dense)
    interrupt(reference)
    with downloaded("*.part")[0].open("r+b") as partial:
        partial.write(b"rot!")

    with pytest.raises(ModelError, match="checksum"):
        fetch_model(reference)
    assert fetch_model(reference).read_bytes() == tiny_dense.read_bytes()


def test_a_split_model_is_whole_only_with_every_shard(hub, shards):
    reference = [hub.publish(shard) for shard in shards][1]
    interrupt(reference)
    assert local_path(reference) is None and shards[0].name not in [path.name for path in downloaded()]

    first = fetch_model(reference)

    assert first.name == shards[0].name
    assert all(first.with_name(shard.name).read_bytes() == shard.read_bytes() for shard in shards)


def test_a_wrong_model_is_refused_before_it_is_downloaded(hub, shards, tmp_path):
    projector = write_shape(
        "tiny-dense", tmp_path / "p.gguf", Vocabulary(), metadata={"general.type": "mmproj"}
    )

    with pytest.raises(ModelError, match="projector"):
        fetch_model(hub.publish(projector))
    with pytest.raises(ModelError, match=r"00002-of-00003\.gguf is missing"):
        fetch_model(hub.publish(shards[0]))
    assert not downloaded("*")


def test_too_little_disk_is_found_before_downloading(hub, tiny_dense, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1024**2))

    with pytest.raises(ModelError, match=r"needs .* more in .*, and 1(\.0)? MiB is free"):
        fetch_model(hub.publish(tiny_dense))
    assert not any(path.stat().st_size for path in downloaded("*.gguf*"))


def test_a_disk_that_fills_up_is_one_message(hub, tiny_dense, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(download.os, "fsync", full)

    with pytest.raises(ModelError, match="No space left on device"):
        fetch_model(hub.publish(tiny_dense))
    assert not downloaded()


def test_a_second_download_waits_for_the_first(hub, tiny_dense):
    reference, waiting, labels = hub.publish(tiny_dense), threading.Event(), []
    second = threading.Thread(
        target=fetch_model, args=(reference, lambda label, *sizes: (labels.append(label), waiting.set()))
    )

    def start_second(label, done_bytes, total_bytes):
        if not done_bytes:
            second.start()
            assert waiting.wait(60)

    path = fetch_model(reference, start_second)
    second.join(60)

    assert all(label.startswith("Waiting") for label in labels)
    assert path.read_bytes() == tiny_dense.read_bytes()


def test_the_token_opens_a_gated_model_and_never_leaves_the_hub(hub, tiny_dense, monkeypatch):
    reference, hub.token = hub.publish(tiny_dense), "hf_secret"
    with pytest.raises(ModelError, match=r"gated.*HF_TOKEN"):
        fetch_model(reference)

    monkeypatch.setenv("HF_TOKEN", "hf_secret\r\n")

    assert fetch_model(reference).exists()
    assert not hub.tokens_seen_by_storage


def test_the_token_can_be_withheld(hub, tiny_dense, monkeypatch):
    reference, hub.token = hub.publish(tiny_dense), "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    with pytest.raises(ModelError, match="unset HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        fetch_model(reference)


def test_a_token_file_that_cannot_be_read_keeps_no_public_model_away(hub, tiny_dense, home, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    (home / ".cache/huggingface/token").mkdir(parents=True)
    assert fetch_model(hub.publish(tiny_dense)).exists()


def test_a_mangled_token_is_not_printed(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "“hf_secret”")

    with pytest.raises(ModelError, match="HF_TOKEN") as raised:
        inspect_model("hf:acme/tiny/m.gguf")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("reference", ["starter", "hf:acme/tiny/m.gguf"])
def test_an_unreachable_hub_is_one_message(hub, monkeypatch, reference):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")

        with pytest.raises(HubUnreachableError, match=r"Cannot reach .* path of a GGUF"):
            fetch_model(reference)


def test_offline_mode_is_respected(hub, tiny_dense, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    with pytest.raises(HubUnreachableError, match="HF_HUB_OFFLINE"):
        fetch_model(hub.publish(tiny_dense))
    assert hub.requests == 0


def test_a_copy_in_the_hugging_face_cache_is_used(hub, home, tiny_dense):
    repository = home / ".cache/huggingface/hub/models--acme--tiny"
    for folder in ("refs", "snapshots/abc123"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc123")
    (link := repository / "snapshots/abc123/m.gguf").symlink_to(tiny_dense)

    assert fetch_model("hf:acme/tiny/m.gguf") == link
    assert hub.requests == 0


def test_progress_in_a_log_is_a_line_for_each_tenth(capsys):
    with terminal_progress() as progress:
        for done_bytes in range(1001):
            progress("Downloading m", done_bytes, 1000)

    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 11 and lines[-1].startswith("Downloading m: 100% of ")


def test_a_local_model_loads_no_heavy_library(tiny_dense):
    script = "import sys, homeserve.models.locate as m; m.fetch_model(sys.argv[1]); print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", script, tiny_dense], text=True).split()

    assert "homeserve.models.header" in modules
    assert not {"numpy", "gguf", "httpx"} & set(modules)
