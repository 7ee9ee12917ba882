"""Candidates in turn, from a mirror. The libraries are words: `libllama.so` says how its check ends."""

import os
import shutil
import socket

import httpx
import pytest

from homeserve.install.box import Box
from homeserve.install.candidate import InstallRequest
from homeserve.install.installer import install_engine
from homeserve.install.system import COMPILER
from homeserve.llama.check import Check
from homeserve.values.errors import HomeserveError
from tests.support.boxes import box, card

NO_CARD = Box(box(), glibc=(2, 39))
NVIDIA = Box(box(card(compute_capability=(8, 6))), cuda=(12, 4), glibc=(2, 39))
AMD = Box(box(card(name="Radeon", vendor="amd")), glibc=(2, 39))


def libraries(*backends, verdict="good"):
    names = {f"libggml-{backend}.so": backend.encode() for backend in backends}
    return {"libllama.so": verdict.encode(), "libllama.so.1": verdict.encode(), "libmtmd.so": b"mtmd"} | names


@pytest.fixture(autouse=True)
def checks(monkeypatch, target):
    """Whether each check was on a GPU. The box has every library, but no compiler."""
    made = []

    def check_engine(placement, folder):
        made.append(placement.gpu)
        verdict = (folder / "libllama.so").read_text()
        return Check(problem=None if verdict == "good" else verdict)

    def find_compilers(*_):
        raise COMPILER.missing()

    monkeypatch.setattr("homeserve.install.installer.check_engine", check_engine)
    monkeypatch.setattr("homeserve.install.toolchain.find_compilers", find_compilers)
    for module in ("box", "releases"):
        monkeypatch.setattr(f"homeserve.install.{module}.has_library", lambda name: True)
    return made


def install(where, engine=None, **request):
    return install_engine(InstallRequest(engine, **request), where)


def publish_cuda_wheel(mirror, verdict="good"):
    mirror.put_engine_wheel("cu124", libraries("cuda", verdict=verdict))
    for project, library in (("cuda-runtime", "libcudart.so.12"), ("cublas", "libcublas.so.12")):
        versions = {
            version: {f"nvidia/x/lib/{library}": library + version, "nvidia/x/lib/libnvblas.so.12": ""}
            for version in ("12.1.9", "12.4.140", "12.4.53", "12.9.1")
        }
        mirror.put_wheels("pypi", f"nvidia-{project}-cu12", versions)


def test_a_release_brings_only_libraries_and_a_second_checkout_needs_no_network(mirror, target, checks):
    mirror.put_release("cuda-12.8-x64", libraries("cuda", "rpc"))
    assert install(NVIDIA).record.route == "release" and checks == [True]
    expected = {*libraries("cuda", "rpc"), "libcudart.so.12", "libcublas.so.12", "engine.json"}
    assert {path.name for path in target.iterdir()} == expected

    mirror.asked.clear()
    assert not install(NVIDIA).changed and checks == [True, True]
    shutil.rmtree(target)
    assert install(NVIDIA).changed and mirror.asked == []


def test_a_wheel_follows_a_release_that_fails_and_gets_the_runtime_of_the_driver(mirror, target, capsys):
    mirror.put_release("cuda-12.8-x64", libraries("cuda", verdict="No kernel image."))
    publish_cuda_wheel(mirror)

    assert install(NVIDIA).record.title == "llama-cpp-python's cu124 wheel"
    said = capsys.readouterr().err
    assert "CUDA 13.5 build. It needs NVIDIA's driver 580 or newer, for CUDA 13.0" in said
    assert "CUDA 12.8 build. No kernel image." in said
    assert (target / "libcublas.so.12").read_text().endswith("12.4.140")
    assert (target / "libllama.so.1").is_symlink() and (target / "libggml-base-1a2b.so.1").exists()
    assert not (target / "libnvblas.so.12").exists()


def test_vulkan_stands_in_for_cuda_only_when_the_choice_was_ours(mirror, capsys):
    publish_cuda_wheel(mirror, "SIGILL.")
    mirror.put_release("vulkan-x64", libraries("vulkan"))

    with pytest.raises(HomeserveError, match="No CUDA engine works here"):
        install(NVIDIA, "cuda")
    assert "It needs a C and C++ compiler" in capsys.readouterr().err
    assert install(NVIDIA).record.engine == "vulkan"
    assert not install(NVIDIA).changed

    mirror.put_release("cuda-12.8-x64", libraries("cuda"))
    assert install(NVIDIA, "auto").record.engine == "cuda"


def test_a_failure_is_remembered_until_the_box_changes_or_the_owner_insists(mirror, capsys):
    def fetches(where, **request):
        mirror.sent_bytes = 0
        with pytest.raises(HomeserveError, match="No Vulkan engine"):
            install(where, **request)
        return mirror.sent_bytes > 0

    mirror.put_release("vulkan-x64", libraries("vulkan", verdict="Wrong numbers."))
    assert fetches(AMD) and not fetches(AMD)
    assert "Wrong numbers. (--retry" in capsys.readouterr().err
    assert fetches(AMD, retry=True)
    assert fetches(Box(box(card(name="Another Radeon", vendor="amd")), glibc=(2, 39)))


def test_a_gpu_engine_never_becomes_a_cpu_one_unasked(mirror, target):
    mirror.put_release("x64", libraries())
    with pytest.raises(HomeserveError, match="homeserve engine install cpu"):
        install(AMD)

    mirror.put_release("vulkan-x64", libraries("vulkan"))
    install(AMD)
    driverless = Box(box(card(vendor="amd", problem="No driver.")), glibc=(2, 39))
    assert install(NO_CARD).record.engine == install(driverless, "auto").record.engine == "vulkan"
    assert install(NO_CARD, "auto").record.engine == "cpu"


def test_a_new_card_is_noticed_unless_the_cpu_was_chosen(mirror):
    mirror.put_release("x64", libraries())
    mirror.put_release("vulkan-x64", libraries("vulkan"))
    assert install(NO_CARD).record.engine == "cpu"
    assert install(AMD).record.engine == "vulkan"
    assert install(AMD, "cpu").record.engine == install(AMD).record.engine == "cpu"


def test_a_failed_change_leaves_the_engine_and_a_good_one_leaves_open_files(mirror, target):
    mirror.put_release("x64", libraries("rpc"))
    mirror.put_release("vulkan-x64", libraries("vulkan", verdict="Device lost."))
    install(NO_CARD)
    with pytest.raises(HomeserveError, match="left as it was"):
        install(AMD, "vulkan")

    mirror.put_engine_wheel("vulkan", libraries("vulkan"))
    with (target / "libggml-rpc.so").open() as held_by_a_daemon:
        install(AMD, "vulkan")
        assert held_by_a_daemon.read() == "rpc" and not (target / "libggml-rpc.so").exists()


@pytest.mark.parametrize("in_the_cache_too", [False, True])
def test_damage_that_no_computation_would_show_is_repaired(mirror, target, in_the_cache_too, capsys):
    mirror.put_release("x64", libraries())
    install(NO_CARD)
    for library in target.parent.rglob("libmtmd.so") if in_the_cache_too else [target / "libmtmd.so"]:
        library.write_text("cut short")

    assert install(NO_CARD).changed and (target / "libmtmd.so").read_text() == "mtmd"
    assert "libmtmd.so has changed" in capsys.readouterr().err


def test_an_engine_for_older_bindings_is_replaced(mirror, target):
    mirror.put_release("x64", libraries())
    install(NO_CARD).record.model_copy(update={"bindings": "0.3.1"}).write(target)
    assert install(NO_CARD).changed


def test_asking_for_rpc_replaces_a_wheel(mirror):
    mirror.put_engine_wheel("vulkan", libraries("vulkan"))
    assert install(AMD).record.route == "wheel"
    mirror.put_release("vulkan-x64", libraries("vulkan", "rpc"))
    assert install(AMD, rpc=True).record.route == "release"


def test_a_full_card_condemns_no_engine(mirror):
    mirror.put_release("vulkan-x64", libraries("vulkan", verdict="ErrorOutOfDeviceMemory"))
    for _ in range(2):
        with pytest.raises(HomeserveError, match="Stop the daemon"):
            install(AMD)
    assert not any("whl" in address for address in mirror.asked)


def test_a_broken_transfer_is_resumed_and_not_taken_for_a_missing_file(mirror):
    mirror.put_release("vulkan-x64", libraries("vulkan") | {"libggml.so": os.urandom(100_000)})
    mirror.put_engine_wheel("vulkan", libraries("vulkan"))
    mirror.status = 503
    with pytest.raises(HomeserveError, match="will resume"):
        install(AMD)

    mirror.status, mirror.drop_after_bytes = None, 30_000
    assert install(AMD).record.route == "release" and mirror.sent_bytes < 110_000


def test_a_file_that_is_not_the_pinned_one_is_never_loaded(mirror, checks, capsys):
    mirror.put_release("x64", libraries())
    mirror.put(next(iter(mirror.files)), b"something else")
    with pytest.raises(HomeserveError, match="No CPU engine"):
        install(NO_CARD)
    assert "did not match its checksum" in capsys.readouterr().err and checks == []


def test_a_silent_host_is_waited_for_once(monkeypatch, capsys):
    monkeypatch.setattr("homeserve.install.web.ASKING_TIMEOUT", httpx.Timeout(0.1))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in ("ENGINE_RELEASES", "ENGINE_INDEX"):
            monkeypatch.setenv(name, f"http://owner:secret@127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(HomeserveError, match="No CUDA or Vulkan engine"):
            install(NVIDIA)
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    said = capsys.readouterr().err
    assert said.count("Cannot reach 127.0.0.1") == 8 and "secret" not in said


@pytest.mark.parametrize(
    ("where", "engine", "absent", "advice"),
    [
        (NO_CARD, "cuda", "", "nvidia-driver"),
        (NVIDIA, "cuda", "libcuda.so.1", "libcuda.so.1"),
        (AMD, None, "libvulkan.so.1", "Vulkan's loader"),
        (Box(box(card(vendor="amd", obstacles=[("vulkan", "Join render.")]))), None, "", "Join render."),
        (AMD, "rocm", "libamdhip64.so.7", "ROCm 7"),
        (NO_CARD, None, "libgomp.so.1", "OpenMP"),
        (Box(box(), glibc=(2, 31)), None, "", "glibc 2.34, and this system has 2.31"),
    ],
)
def test_what_the_box_lacks_is_named_before_anything_is_fetched(
    where, engine, absent, advice, mirror, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    for module in ("box", "releases", "wheels"):
        monkeypatch.setattr(f"homeserve.install.{module}.has_library", lambda name: name != absent)
    with pytest.raises(HomeserveError):
        install(where, engine)
    assert advice in capsys.readouterr().err and mirror.asked == []


def test_an_image_gets_a_gpu_engine_with_no_card_to_check_it_on(mirror, checks):
    mirror.put_release("cuda-12.8-x64", libraries("cuda"))
    assert install(NO_CARD, "cuda", no_device=True, portable=True).record.engine == "cuda"
    assert checks == [False]


def test_a_folder_of_the_owners_is_checked_but_never_replaced(mirror, target):
    target.mkdir()
    for name, content in libraries().items():
        (target / name).write_bytes(content)
    assert install(NO_CARD).record.route == "other"
    with pytest.raises(HomeserveError, match="will not replace"):
        install(AMD, "vulkan")
    assert {path.name for path in target.iterdir()} == set(libraries())
