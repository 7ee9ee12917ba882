import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from scripts import install

CHECKOUT = Path(__file__).parents[2]
LIBRARIES = ".venv/lib/python3.11/site-packages/llama_cpp/lib"


@pytest.fixture
def checkout(monkeypatch, tmp_path):
    """`make` returns the steps it took. The engine's installer finds no card, and fails at cuda."""
    (folder := tmp_path / "checkout").mkdir()
    steps = []
    for name in ("pyproject.toml", "uv.lock"):
        (folder / name).write_text("")

    def install_packages(python):
        python.parent.mkdir(parents=True, exist_ok=True)
        python.touch()
        steps.append("packages")

    def install_engine(python, arguments, cmake_args):
        steps.append(" ".join(["engine", *arguments, *cmake_args.split()]))
        if "cuda" in arguments:
            sys.exit(1)
        (libraries := python.parents[2] / LIBRARIES).mkdir(parents=True, exist_ok=True)
        (libraries / "libllama.so").touch()
        if "--rpc" in arguments:
            (libraries / "libggml-rpc.so").touch()
        named = next((word for word in arguments if word in ("cpu", "vulkan")), None)
        if named or "auto" in arguments or not (libraries / "engine.json").exists():
            record = {"engine": named or "cpu", "automatic": not named, "cmake_args": cmake_args}
            (libraries / "engine.json").write_text(json.dumps(record))

    def make(engine="", cmake_args="", folder=folder, **wishes):
        steps.clear()
        install.install(folder, engine, cmake_args, **wishes)
        return steps.copy()

    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    monkeypatch.setattr(install, "install_packages", install_packages)
    monkeypatch.setattr(install, "install_engine", install_engine)
    return SimpleNamespace(folder=folder, make=make)


def test_a_second_run_does_nothing_unless_something_changed(checkout):
    assert checkout.make() == ["packages", "engine"]
    assert checkout.make() == checkout.make("cpu") == []
    assert checkout.make("vulkan") == ["engine vulkan"]
    assert checkout.make() == []
    assert checkout.make(cmake_args="-DX=1") == ["engine -DX=1"]

    (checkout.folder / "uv.lock").write_text("newer")
    assert checkout.make() == ["packages", "engine"]
    assert checkout.make("auto") == ["engine auto"]


def test_make_install_always_checks_and_the_tests_get_rpc(checkout):
    checkout.make()
    assert checkout.make(check=True) == ["engine"]
    assert checkout.make(rpc=True) == ["engine --rpc"]
    assert checkout.make(rpc=True) == []


def test_a_failed_change_of_engine_goes_back_to_the_last_one(checkout):
    checkout.make("vulkan")
    with pytest.raises(SystemExit):
        checkout.make("cuda")

    assert checkout.make() == ["engine"]
    assert checkout.make() == checkout.make("vulkan") == []


@pytest.mark.parametrize(("choice", "again"), [(("vulkan", "-DX=1"), "engine vulkan -DX=1"), ((), "engine")])
def test_a_moved_checkout_gets_a_new_environment_and_keeps_a_choice(checkout, choice, again):
    checkout.make(*choice)
    (checkout.folder / ".venv/stale").touch()
    moved = checkout.folder.rename(checkout.folder.with_name("moved"))

    assert checkout.make(folder=moved) == ["packages", again]
    assert not (moved / ".venv/stale").exists()


def test_the_choice_that_the_first_release_recorded_is_kept(checkout):
    (python := checkout.folder / ".venv/bin/python").parent.mkdir(parents=True)
    python.touch()
    record = {"place": install.place(python), "inputs": "older", "engine": "vulkan", "cmake_args": ""}
    (checkout.folder / ".venv/installed.json").write_text(json.dumps(record))

    assert checkout.make() == ["packages", "engine vulkan"]


def test_it_needs_no_package():
    subprocess.run([sys.executable, "-S", "-c", "import scripts.install"], cwd=CHECKOUT, check=True)


def test_make_names_a_missing_python_and_a_wrong_engine(tmp_path):
    for argument, message in (
        ("PYTHON=", "sudo apt install python3.11"),
        ("ENGINE=voodoo", "auto, cpu, cuda"),
    ):
        command = ["make", "install", f"PYTHON={sys.executable}", argument]
        made = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)

        assert made.returncode and message in made.stderr and "Traceback" not in made.stderr
