"""The commands' standard output, with an environment that prints from Python and from C."""

import json
import os
import subprocess

from mountaincar_ppo.runs.discovery import find_runs
from tests.helpers import (
    ROOT,
    SMALL_SETTINGS,
    get_command_line,
    get_nonconforming_env_id,
    run_command,
    to_hyperparams_args,
    train_in_process,
)

ENV_ID = get_nonconforming_env_id("PrintingEnv")


def test_evaluate_json_excludes_env_output(tmp_path):
    run = train_in_process(tmp_path, env=ENV_ID, n_timesteps=64, **SMALL_SETTINGS)
    process = run_command("evaluate", run.path, "--env", ENV_ID, "--json")
    assert json.loads(process.stdout)[0]["raw_return"] == run.summary.eval.raw_return
    assert "from C" in process.stderr


def test_train_finishes_with_broken_or_closed_stdout(tmp_path):
    arguments = ["--algo", "inhouse", "--env", ENV_ID, "-n", 64]
    command = get_command_line("train", *arguments, *to_hyperparams_args(SMALL_SETTINGS), "-f")
    with subprocess.Popen([*command, tmp_path / "a"], cwd=ROOT, stdout=subprocess.PIPE) as piped:
        piped.stdout.close()
    closed = subprocess.run([*command, tmp_path / "b"], cwd=ROOT, preexec_fn=lambda: os.close(1))
    assert (piped.returncode, closed.returncode) == (0, 0)
    assert [len(run.read_episodes()["step"]) for run in find_runs(tmp_path)] == [1, 1]
