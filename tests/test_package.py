"""What a release holds, and that it runs away from the checkout."""

import os
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [
    ROOT / path for path in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]

# It runs at every start, so the processes that the demo starts lack them too.
WITHOUT_POSIX = """
import os, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "readline", "resource", "termios"]))
for name in "chown fdatasync fork geteuid getuid pread pwrite register_at_fork".split():
    vars(os).pop(name, None)
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The wheel is built from the sdist, as an installer builds it."""
    folder = tmp_path_factory.mktemp("release")
    [sdist] = SdistBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with tarfile.open(sdist) as archive:
        archive.extractall(folder / "sdist", filter="data")
    [source] = (folder / "sdist").iterdir()
    [wheel] = WheelBuilder(str(source)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "wheel")
    return folder / "wheel"


def files_of(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package).as_posix() for path in files}


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(unpacked):
    held = {path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"}
    assert held == {package.name for package in PACKAGES}
    for package in PACKAGES:
        assert files_of(unpacked / package.name) == files_of(package) | {"py.typed"}


@pytest.mark.long
def test_the_wheel_runs_the_demo_without_what_only_posix_has(unpacked, tmp_path):
    (tmp_path / "start").mkdir()
    (tmp_path / "start" / "sitecustomize.py").write_text(WITHOUT_POSIX)
    environment = os.environ | {"PYTHONPATH": f"{unpacked}{os.pathsep}{tmp_path / 'start'}"}

    def python(*words):
        ran = subprocess.run(
            [sys.executable, *words], env=environment, capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    program = "import os, turnledger; print(hasattr(os, 'fork'), turnledger.__file__)"
    assert python("-c", program).startswith(f"False {unpacked}")
    assert "demo-1" in python("-m", "turnledger", "demo")
