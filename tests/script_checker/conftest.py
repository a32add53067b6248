import textwrap

import pytest

from mountaincar_ppo.script_checker import api, profiling
from mountaincar_ppo.script_checker.checks import learning


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    """A function that writes a user's script into the working directory, which starts empty."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
    monkeypatch.chdir(directory)

    def write_script(source, name="ppo.py"):
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source), encoding="utf-8")
        return path

    return write_script


@pytest.fixture
def without_checks(monkeypatch):
    monkeypatch.setattr(api, "CHECKS", {})


@pytest.fixture(autouse=True)
def short_probe_runs(monkeypatch):
    """Scale the run lengths to the test scripts, whose rollouts have at most 300 steps."""
    monkeypatch.setattr(profiling, "STEP_BUDGETS", (700, 2_800, 5_600))
    monkeypatch.setattr(profiling, "EVALUATION_STEP_ALLOWANCE", 10)
    monkeypatch.setattr(learning, "MIN_RUN_STEPS", 700)


@pytest.fixture
def minimal_probe_runs(short_probe_runs, monkeypatch):
    """Shorten the runs further for exact checks, which need an update but no statistics."""
    monkeypatch.setattr(profiling, "STEP_BUDGETS", (320, 1_280, 5_120))
