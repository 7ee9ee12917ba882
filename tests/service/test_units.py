import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from homeserve.config.paths import packaged_dir
from homeserve.config.settings import Settings
from homeserve.service import units
from homeserve.service.deployment import Deployment
from homeserve.service.host import Scope
from homeserve.service.units import render_unit
from homeserve.values.errors import HomeserveError

needs_systemd_analyze = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd-analyze")
AWKWARD = '/home/owner/my "best" 100% $models: ü/m.gguf'


def unit_for(scope, model=AWKWARD, config="/etc/homeserve/config.yaml"):
    return render_unit(Deployment(scope, Path(config), Settings(model=model)))


def directives(unit, name):
    return [line.partition("=")[2] for line in unit.splitlines() if line.startswith(f"{name}=")]


def analyze(folder, unit, *arguments):
    (path := folder / "homeserve.service").write_text(unit)
    return subprocess.run(["systemd-analyze", *arguments, path], capture_output=True, text=True)


@needs_systemd_analyze
@pytest.mark.parametrize("scope", Scope)
def test_systemd_accepts_every_line(scope, tmp_path):
    result = analyze(tmp_path, unit_for(scope, config=AWKWARD), "verify", "--recursive-errors=no")
    assert result.returncode == 0, result.stderr
    assert "homeserve.service" not in result.stderr


@needs_systemd_analyze
@pytest.mark.parametrize("name", ["homeserve.service", "homeserve-user.service"])
def test_the_shipped_units_are_valid_as_they_stand(name, tmp_path):
    result = analyze(
        tmp_path, (packaged_dir("systemd") / name).read_text(), "verify", "--recursive-errors=no"
    )
    assert result.returncode == 0, result.stderr


@needs_systemd_analyze
def test_the_exposure_score_is_at_most_2_5(tmp_path):
    result = analyze(tmp_path, unit_for(Scope.SYSTEM), "security", "--offline=true", "--threshold=25")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "name", ["PrivateDevices", "DeviceAllow", "DevicePolicy", "ProtectClock", "ProcSubset", "DynamicUser"]
)
def test_nothing_that_can_hide_a_gpu_is_set(name):
    assert directives(unit_for(Scope.SYSTEM), name) == []


@pytest.mark.parametrize("scope", Scope)
def test_commands_name_this_python_and_the_config(scope):
    unit = unit_for(scope, config="/srv/a b/50%$.yaml")
    (start,) = directives(unit, "ExecStart")
    assert sys.executable in start
    assert start.endswith('-m homeserve serve --config "/srv/a b/50%%$$.yaml"')
    assert "/usr/bin/env" not in unit


@pytest.mark.parametrize("scope", Scope)
def test_it_is_retried_for_ever_and_has_files_to_spare(scope):
    unit = unit_for(scope)
    assert (directives(unit, "StartLimitIntervalSec"), directives(unit, "Restart")) == (["0"], ["on-failure"])
    assert int(directives(unit, "LimitNOFILE")[0]) > 4096


def test_each_shard_in_a_home_is_let_through_and_nothing_beside_it():
    unit = unit_for(Scope.SYSTEM, "/home/guest/m-00001-of-00002.gguf")
    assert [path for path in directives(unit, "BindReadOnlyPaths") if "/home/guest" in path] == [
        "-/home/guest/m-00001-of-00002.gguf",
        "-/home/guest/m-00002-of-00002.gguf",
    ]


def mount(monkeypatch, *points):
    partitions = [SimpleNamespace(mountpoint=point) for point in points]
    monkeypatch.setattr(units.psutil, "disk_partitions", lambda all: partitions)


@needs_systemd_analyze
@pytest.mark.parametrize("point", ["/mnt/my-pool", "/.media/Küche 100%/a_b:c.d", "/srv/a\\b"])
def test_a_mount_is_named_as_systemd_names_it(point, monkeypatch, tmp_path):
    mount(monkeypatch, point)
    name = subprocess.check_output(["systemd-escape", "--path", "--suffix=mount", point], text=True).strip()
    unit = unit_for(Scope.SYSTEM, f"{point}/m.gguf")
    assert name in directives(unit, "Wants")
    assert "homeserve.service" not in analyze(tmp_path, unit, "verify", "--recursive-errors=no").stderr


def test_a_model_on_a_data_pool_is_waited_for_but_not_required_and_needs_no_binding(monkeypatch):
    mount(monkeypatch, "/", "/mnt/tank", "/mnt/tank/models", "/mnt/tank/photos", "/mnt/tan")
    unit = unit_for(Scope.SYSTEM, "/mnt/tank/models/m.gguf")
    wanted = ["network-online.target", "mnt-tank-models.mount", "mnt-tank.mount"]
    assert directives(unit, "Wants") == directives(unit, "After") == wanted
    assert directives(unit, "Requires") == directives(unit, "RequiresMountsFor") == []
    assert not any("tank" in path for path in directives(unit, "BindReadOnlyPaths"))


def test_links_into_a_home_are_followed(tmp_path, monkeypatch):
    home = tmp_path.resolve() / "home"
    monkeypatch.setattr(units, "HIDDEN_FOLDERS", (home,))
    (home / "venv").mkdir(parents=True)
    (home / "blob").touch()
    (home / "snapshot.gguf").symlink_to("blob")
    (outside := tmp_path / "model.gguf").symlink_to(home / "snapshot.gguf")
    needed = [outside, home / "venv", home / "venv/bin/python"]
    assert units.hidden_paths(needed) == [home / "blob", home / "snapshot.gguf", home / "venv"]


def test_a_path_cannot_add_a_line_to_the_unit():
    with pytest.raises(HomeserveError, match="unprintable"):
        unit_for(Scope.SYSTEM, "/home/owner/a\nUser=root\n/m.gguf")


def test_a_user_unit_keeps_the_shells_folders_but_not_its_secrets(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", "/data/my state")
    monkeypatch.setenv("HOMESERVE_API_KEY", "hs-secret")
    unit = unit_for(Scope.USER)
    assert '"XDG_STATE_HOME=/data/my state"' in directives(unit, "Environment")
    assert "hs-secret" not in unit


@pytest.mark.parametrize("scope", Scope)
def test_the_variables_that_a_driver_needs_reach_the_service(scope, monkeypatch):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    monkeypatch.setenv("HF_TOKEN", "secret")
    unit = unit_for(scope)
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in directives(unit, "Environment")
    assert "" not in directives(unit, "Environment") and "secret" not in unit


def test_every_nvidia_node_is_made_outside_the_sandbox():
    commands = directives(unit_for(Scope.SYSTEM), "ExecStartPre")
    assert commands == ["-+/usr/bin/nvidia-smi -L", "-+/usr/bin/nvidia-modprobe -u -c 0"]
