"""A run directory executes no code unless the user trusts it."""

import base64
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mountaincar_ppo import InputError, evaluate, load_policy, resume
from mountaincar_ppo.reports.compare_runs import create_runs_report
from mountaincar_ppo.runs.discovery import find_runs
from tests.helpers import ROOT, run_command


class CreateFileOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_run_directory_is_never_unpickled(tmp_path):
    marker = tmp_path / "marker"
    log_directory = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "logs")
    payload = pickle.dumps(CreateFileOnUnpickle(marker))
    data = {"policy_class": {":serialized:": base64.b64encode(payload).decode()}}
    for run in find_runs(log_directory):
        (run.path / "vecnormalize.pkl").write_bytes(payload)
        with zipfile.ZipFile(run.path / "model.zip", "w") as archive:
            archive.writestr("data", json.dumps(data))
            archive.writestr("policy.pth", payload)
    run_directory = log_directory / "ppo_finished"
    evaluate(run_directory, episodes=1)
    evaluate(run_directory, export_sb3=tmp_path / "export")
    assert create_runs_report(log_directory).tables
    assert len(resume(log_directory)) == 2
    np.savez(run_directory / "final.npz", log_std=np.array([CreateFileOnUnpickle(marker)]))
    with pytest.raises(InputError, match=r"final\.npz"):
        load_policy(run_directory)
    assert not marker.exists()
    pickle.loads(payload).close()
    assert marker.exists()  # Positive control: unpickling the payload creates the marker.


def test_env_module_is_imported_only_with_matching_env_argument(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_envs.py").write_text(
        "import gymnasium, pathlib\n"
        "pathlib.Path('imported').touch()\n"
        "from gymnasium.envs.classic_control import PendulumEnv\n"
        "gymnasium.register('Custom-v0', PendulumEnv, max_episode_steps=5)\n"
    )
    env_id, marker = "my_envs:Custom-v0", Path("imported")
    arguments = ("--algo", "inhouse", "--env", env_id, "--seed", "0-1", "-n", 100)
    assert "general-purpose" in run_command("train", *arguments, cwd=tmp_path).stdout
    marker.unlink()
    finished, unfinished = find_runs(tmp_path)
    (unfinished.path / "summary.json").unlink()
    with pytest.raises(InputError, match="--env"):
        evaluate(finished.path)
    with pytest.raises(InputError, match="--env"):
        resume("logs")
    assert create_runs_report(Path("logs")).tables
    assert not marker.exists()

    resume("logs", env=env_id)
    assert marker.exists()
    output = run_command("evaluate", "--env", env_id, "--json", cwd=tmp_path).stdout
    assert [result["success_rate"] for result in json.loads(output)] == [None, None]
