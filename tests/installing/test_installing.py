"""The package installs as users install it, and beside other frameworks.

`make test-install` runs these. They need uv and a package index, whose answers change by the day.
"""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = [
    "agent-framework",
    "agent-framework-core",
    "claude-agent-sdk",
    "crewai",
    "google-adk",
    "litellm",
    "llama-index",
    "strands-agents",
]


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Unlike other tests, these keep the home folder, which has uv's settings and cache."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def run(*command, given=None):
    ran = subprocess.run(command, input=given, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def resolved(*requirements):
    command = ["uv", "pip", "compile", "--no-header", "--no-annotate", "-"]
    return run(*command, given="\n".join(requirements)).splitlines()


def newest(name):
    """As an exact pin, or the resolver would make room for us by choosing an older release."""
    [pin] = [line for line in resolved(name) if line.startswith(f"{name}==")]
    print(pin)
    return pin


def demo_after_installing(*requirements):
    run("uv", "venv", "environment")
    run("uv", "pip", "install", "--python", "environment", *requirements)
    return run("environment/bin/turnledger", "--store", "sqlite:///ledger.db", "demo")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_core_resolves_beside(framework, wheel):
    pin = newest(framework)
    assert pin in resolved(pin, f"turnledger @ {wheel.as_uri()}")


@pytest.mark.parametrize("framework", ["litellm", "strands-agents"])
def test_every_extra_resolves_beside(framework, wheel):
    pin = newest(framework)
    assert pin in resolved(pin, f"turnledger[all] @ {wheel.as_uri()}")


@pytest.mark.parametrize("framework", ["agent-framework-core", "crewai"])
def test_the_demo_runs_beside(framework, wheel):
    assert "demo-1" in demo_after_installing(wheel, newest(framework))


def test_the_demo_runs_from_a_git_url():
    assert "demo-1" in demo_after_installing(f"git+{ROOT.as_uri()}")
