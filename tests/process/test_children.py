"""What a child says reaches the log, what it leaves behind, and which cards it may touch."""

import pytest

from homeserve.llama.native.devices import visibility
from homeserve.process.child import Child
from homeserve.values.engine import Placement
from tests.support.engine import in_event_loop

PREAMBLE = "import os\nfrom homeserve.process.channel import *\nconnect_to_parent()\n"


async def ending_of(source, tmp_path, monkeypatch):
    (tmp_path / "doomed.py").write_text(PREAMBLE + source)
    monkeypatch.syspath_prepend(tmp_path)
    return await (await Child.start("doomed", print)).wait()


@in_event_loop
async def test_a_traceback_is_logged_without_its_message(tmp_path, monkeypatch, caplog):
    ending = await ending_of("def step(): {}['sec' + 'ret']\nstep()\n", tmp_path, monkeypatch)
    assert ending == "exited with code 1 (KeyError)"
    assert 'doomed.py", line 4, in step' in caplog.text and "secret" not in caplog.text


@in_event_loop
async def test_the_first_error_is_the_cause_of_an_abort(tmp_path, monkeypatch, caplog):
    source = (
        "from homeserve.llama.native.library import on_log\n"
        "for level, text in (3, b'falling back'), (3, b'falling back'), (2, b'loaded'), "
        "(3, b'n_ctx_seq (32768) > n_ctx_train (8192) -- possible training context overflow'), "
        "(4, b'CUDA error: out of memory'), (4, b'  current device: 0'): on_log(level, text, None)\n"
        "os.write(2, b'ggml-cuda.cu:119: CUDA error\\n'); os.abort()\n"
    )
    assert (
        await ending_of(source, tmp_path, monkeypatch) == "was ended by SIGABRT (CUDA error: out of memory)"
    )
    assert [(record.levelname, record.message) for record in caplog.records][:3] == [
        ("WARNING", "doomed: falling back"),
        ("ERROR", "doomed: CUDA error: out of memory"),
        ("ERROR", "doomed: current device: 0"),
    ]


@pytest.mark.parametrize("gpu", [False, True])
@in_event_loop
async def test_finding_no_card_is_an_error_only_where_one_is_wanted(gpu, tmp_path, monkeypatch, caplog):
    """The first message is what a CUDA engine logs while it starts."""
    source = f"""
import contextlib, ctypes, llama_cpp
from homeserve.llama.native import devices, library
from homeserve.values.engine import Placement
log = library.unbound("ggml_log_internal", None, ctypes.c_int, ctypes.c_char_p)
llama_cpp.llama_backend_init = lambda: log(4, b"ggml_cuda_init: no CUDA-capable device is detected")
with contextlib.suppress(HomeserveError):
    devices.open_devices(Placement(gpu={gpu}))
log(4, b"the file is cut short")
log_to_parent("warning", "cause: " + library.take_error())
"""
    await ending_of(source, tmp_path, monkeypatch)
    assert "cause: the file is cut short" in caplog.text
    assert ("no CUDA-capable device" in caplog.text) == gpu


@in_event_loop
async def test_a_crash_dumps_no_core(tmp_path, monkeypatch):
    source = (
        "from resource import *\n"
        "setrlimit(RLIMIT_CORE, [getrlimit(RLIMIT_CORE)[1]] * 2)\n"  # as high as it may go, as in Docker
        "if not (child := os.fork()): os.abort()\n"
        "sys.exit(f'dumped: {os.WCOREDUMP(os.waitpid(child, 0)[1])}')\n"
    )
    monkeypatch.chdir(tmp_path)
    ending = await ending_of(source, tmp_path, monkeypatch)
    assert ending == "exited with code 1 (dumped: False)"


@pytest.mark.parametrize(("chosen", "seen"), [(None, "2"), ("0", "0")])
@in_event_loop
async def test_a_vulkan_card_is_kept_awake_unless_the_owner_says_not(chosen, seen, tmp_path, monkeypatch):
    monkeypatch.delenv("GGML_VK_KEEPALIVE", raising=False)
    if chosen:
        monkeypatch.setenv("GGML_VK_KEEPALIVE", chosen)
    ending = await ending_of("sys.exit(os.environ['GGML_VK_KEEPALIVE'])", tmp_path, monkeypatch)
    assert ending == f"exited with code 1 ({seen})"


@pytest.mark.parametrize(
    ("placement", "visible"),
    [
        (Placement(), "-1"),
        (Placement(remote=("box:1",)), "-1"),
        (Placement(gpu=True), None),
        (Placement(gpu=True, cards=("0000:02:00.0",)), "GPU-b"),
        (Placement(gpu=True, cards=("CUDA1",)), None),
    ],
)
def test_cards_that_were_not_chosen_are_hidden(placement, visible, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    uuids = {"0000:01:00.0": "GPU-a", "0000:02:00.0": "GPU-b"}
    monkeypatch.setattr("homeserve.hardware.nvidia.card_uuids", lambda: uuids)
    assert visibility(placement).get("CUDA_VISIBLE_DEVICES") == visible
