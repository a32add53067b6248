"""A module that a stored run names is imported only if the user trusts it."""

from pathlib import Path

import pytest

from mountaincar_ppo import InputError, compare_runs, evaluate, resume, train
from tests.helpers import copy_run_with_overrides, run_command

pytestmark = pytest.mark.usefixtures("in_process")

CREATE_MARKER = "import pathlib; pathlib.Path('imported').touch()\n"


@pytest.fixture
def marker_path(tmp_path, monkeypatch):
    """The file that a module of these tests creates when it is imported."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "imported"


@pytest.mark.parametrize("key", ["env_wrapper", "callback"])
def test_stored_run_imports_no_code_without_trust(copy_run, marker_path, key):
    Path(f"untrusted_{key}.py").write_text(
        f"{CREATE_MARKER}from gymnasium import Wrapper as env_wrapper\n"
        "from callbacks import ClipStoredActionsCallback as callback\n"
    )
    name = f"untrusted_{key}.{key}"
    finished_path = copy_run("ppo" if key == "callback" else "inhouse")
    log_directory = finished_path.parent
    config = (finished_path / "config.yml").read_text().replace(f"{key}: []", f"{key}: [{name}]")
    (log_directory / "unstarted").mkdir()
    for run_directory in (finished_path, log_directory / "unstarted"):
        (run_directory / "config.yml").write_text(config)

    expected_message = rf"{key}:\[{name}\]"
    with pytest.raises(InputError, match=expected_message):
        train(trained_agent=finished_path)
    if key == "env_wrapper":
        with pytest.raises(InputError, match=expected_message):
            evaluate(finished_path)
    process = run_command("train", "--resume", log_directory, status=2, cwd=Path.cwd())
    assert f"{key}:[{name}]" in process.stderr
    assert "--trust" in process.stderr
    assert compare_runs(log_directory).tables[0].rows
    assert not marker_path.exists()
    resume(log_directory, trust=True)
    assert marker_path.exists()


def test_different_env_argument_does_not_trust_stored_env(trained_runs, tmp_path, marker_path):
    Path("untrusted_env.py").write_text(CREATE_MARKER)
    run_directory = copy_run_with_overrides(
        trained_runs["inhouse"], tmp_path / "logs/run", env="untrusted_env:Car-v0"
    )
    (run_directory / "summary.json").unlink()
    with pytest.raises(InputError, match="env:untrusted_env:Car-v0"):
        resume(run_directory, env="Pendulum-v1")
    assert not marker_path.exists()
