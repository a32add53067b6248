"""Reading a run directory, including a corrupt one."""

import contextlib
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from mountaincar_ppo import InputError, load_policy
from mountaincar_ppo.config.yaml_io import read_yaml
from mountaincar_ppo.runs.run import Run

REQUIRED_FILES = ["config.yml", "summary.json", "episodes.csv", "final.npz"]


def read_all_files(directory):
    return Run(directory).read_episodes(), Run(directory).read_updates(), load_policy(directory)


def test_config_is_compatible_with_pyyaml(trained_runs):
    path = trained_runs["ppo"] / "config.yml"
    assert yaml.safe_load(path.read_text()) == read_yaml(path)


@pytest.mark.parametrize("filename", REQUIRED_FILES)
@pytest.mark.parametrize("fraction", [0, 0.5, 0.9, None])
def test_error_names_truncated_or_missing_file(copy_run, filename, fraction):
    path = copy_run("inhouse") / filename
    content = path.read_bytes()
    path.unlink()
    if fraction is not None:
        path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(InputError, match=filename):
        read_all_files(path.parent)


def test_load_policy_rejects_missing_statistics(copy_run):
    run = Run(copy_run("ppo"))
    model = run.read_arrays("final.npz")
    run.write_arrays("final.npz", {key: model[key] for key in model if "obs_rms" not in key})
    with pytest.raises(InputError, match=r"final\.npz.*obs_rms"):
        load_policy(run.path)


@given(
    filename=st.sampled_from([*REQUIRED_FILES, "updates.csv"]),
    relative_offset=st.floats(0, 1),
    n_deleted=st.integers(0, 9),
    inserted=st.binary(max_size=6),
)
def test_corrupt_run_loads_or_raises_input_error(
    trained_runs, tmp_path_factory, filename, relative_offset, n_deleted, inserted
):
    directory = shutil.copytree(trained_runs["inhouse"], tmp_path_factory.mktemp("corrupt") / "run")
    content = (directory / filename).read_bytes()
    offset = int(relative_offset * len(content))
    (directory / filename).write_bytes(content[:offset] + inserted + content[offset + n_deleted :])
    with contextlib.suppress(InputError):
        episodes, _, policy = read_all_files(directory)
        assert len(episodes["step"]) == 10
        assert abs(policy.predict([-0.5, 0.0])[0]) <= 1
