"""An installed Tilewright does its main job outside the checkout, with no C compiler. Run by `make test-packaging`.

Each environment borrows this one's dependencies. The git install sees only what is committed.
"""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
PIP = (sys.executable, "-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
MODEL = """
import torch
Model = lambda: torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.GELU())
get_inputs = lambda: [torch.randn(4, 32)]
"""
USE = """
import shutil, sys, torch, tilewright, model
assert tilewright.__file__.startswith(sys.prefix) and not any(map(shutil.which, ("cc", "gcc", "g++", "clang")))
torch.manual_seed(0)
eager, x = model.Model(), torch.randn(4, 32)
torch.testing.assert_close(tilewright.load("model.tw")(x), eager(x))
torch.testing.assert_close(torch.compile(eager, backend="tilewright", options={"strict": True})(x), eager(x))
"""


def tracked_files():
    return subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in tracked_files():  # a copy, since setuptools would pick up an earlier build's files
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, folder], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_has_every_file_of_the_package_but_the_training_records(wheel):
    folders = ("compiler/", "ir/", "passes/", "costmodel/", "autotune/")
    sources = (x for x in tracked_files() if x.startswith(folders) and "/records/" not in x)
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert shipped == {f"tilewright/{name.removeprefix('compiler/')}" for name in sources}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job(source, wheel, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    requirement = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(x for x in sys.path if x.endswith("-packages")))
    install = [
        home / "bin/python",
        "-m",
        "pip",
        "--quiet",
        "install",
        "--ignore-installed",
        *OFFLINE,
        requirement,
    ]
    subprocess.run(install, check=True)

    def run(*command):
        environment = os.environ | {"PATH": str(home / "bin")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    (tmp_path / "model.py").write_text(MODEL)
    summary = json.loads(
        run("tilewright", "compile", "model.py", "-t", "cpu", "-t", "cuda:90", "--no-library", "--json")
    )
    assert all(target["check"]["error"] < 1e-5 for target in summary["targets"])
    run("python", "-c", USE)
    run("tilewright", "explain", "model.tw", "--html")
    assert "Roofline" in (tmp_path / "model.html").read_text()
