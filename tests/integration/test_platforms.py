"""Other platforms' defaults: legacy encodings, read-only installations and spawned workers."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, assert_same_result


def run_python(source, **kwargs):
    """Run `source` in a new interpreter, and return its standard output."""
    command = [sys.executable, "-c", source]
    process = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "ascii"])
def test_output_replaces_characters_outside_encoding(encoding):
    source = "from mountaincar_ppo.cli import common, console\n"
    source += "common.run_command(lambda: console.print_columns(['σ'], [['−1 ± 2 🚗']]))"
    variables = os.environ | {"PYTHONIOENCODING": encoding}
    output = run_python(source, cwd=ROOT, env=variables, encoding=encoding)
    assert "-1 " in output
    assert "\\U0001f697" in output


def test_jit_cache_tracks_constants_and_is_optional(tmp_path):
    package_directory = shutil.copytree(
        ROOT / "mountaincar_ppo", tmp_path / "mountaincar_ppo", ignore=lambda *_: ["__pycache__"]
    )
    source = "from mountaincar_ppo.inhouse.normalization import scale_and_clip\n"
    source += "from mountaincar_ppo.numerics.jit import jit_cached\n"
    source += "print(jit_cached(scale_and_clip)(99.0, 1.0))"
    unwritable = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], "/dev/null/missing")
    options = {"cwd": tmp_path, "env": os.environ | unwritable | {"PYTHONDONTWRITEBYTECODE": "1"}}
    assert run_python(source, **options) == "10.0\n"
    assert list(package_directory.rglob("*.nbi"))

    constants_path = package_directory / "policies/conventions.py"
    constants_path.write_text(constants_path.read_text().replace("CLIP = 10.0", "CLIP = 20.0"))
    assert run_python(source, **options) == "20.0\n"

    cache_directory = package_directory / "inhouse/__pycache__"
    shutil.rmtree(cache_directory)
    cache_directory.touch()  # Unlike a permission, a file of that name also blocks root.
    assert run_python(source, **options) == "20.0\n"


def test_spawned_workers_match_reference_and_see_registered_env(trained_runs, tmp_path):
    source = """
import multiprocessing, gymnasium
from mountaincar_ppo import resume, train
multiprocessing.set_start_method("spawn")
resume("repeated")
gymnasium.register("Custom-v0", "gymnasium.envs.classic_control:PendulumEnv")
print(train("inhouse", env="Custom-v0", n_timesteps=1, hyperparams={"max_episode_steps": 5}))
"""
    (tmp_path / "repeated").mkdir()
    shutil.copy(trained_runs["inhouse"] / "config.yml", tmp_path / "repeated")
    output = run_python(source, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "inhouse_seed0" in output
    assert_same_result(tmp_path / "repeated", trained_runs["inhouse"])
