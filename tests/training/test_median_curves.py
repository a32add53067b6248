import json

import pytest

from mountaincar_ppo.runs.discovery import list_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.median_curves import write_median_curves
from tests.helpers import SMALL_SETTINGS, copy_run_with_overrides, read_scalars, train_in_process


@pytest.fixture(scope="module")
def source_run(tmp_path_factory):
    settings = SMALL_SETTINGS | {"n_timesteps": 64, "step_penalty": 0.1}
    return train_in_process(tmp_path_factory.mktemp("source"), **settings)


@pytest.fixture
def create_run(source_run, tmp_path):
    def create_run_with_return(seed, shaped_return, checksum="a"):
        path = copy_run_with_overrides(source_run.path, tmp_path / f"seed{seed}", seed=seed)
        header = "step,shaped_return,raw_return,length,success"
        (path / "episodes.csv").write_text(f"{header}\n50,0,{shaped_return + 5},50,0\n")
        (path / "code_version.json").write_text(json.dumps({"training": {"inhouse/": checksum}}))
        return Run(path)

    return create_run_with_return


def read_quartiles(directory):
    scalars = read_scalars(directory)
    return [dict(scalars[f"episode-return/{name}"])[64] for name in ("q25", "median", "q75")]


def test_quartiles_include_seeds_of_earlier_commands(create_run, tmp_path):
    write_median_curves([create_run(0, 0)], tmp_path)
    assert not list(tmp_path.glob("median*"))
    write_median_curves([create_run(1, 10)], tmp_path)
    write_median_curves([create_run(2, 100), create_run(3, 20), create_run(4, 30)], tmp_path)

    (directory,) = tmp_path.glob("median*")
    assert read_quartiles(directory) == pytest.approx([10, 20, 30])
    steps = [step for step, _ in read_scalars(directory)["episode-return/median"]]
    assert steps == list(range(50, 65))
    assert len(list_runs(tmp_path)) == 5


def test_code_versions_are_not_mixed(create_run, tmp_path):
    runs = [create_run(seed, 4 * seed, checksum) for seed, checksum in enumerate("aabb")]
    write_median_curves(runs, tmp_path)
    assert read_quartiles(tmp_path / "median_inhouse") == pytest.approx([1, 2, 3])
    assert read_quartiles(tmp_path / "median_inhouse_2") == pytest.approx([9, 10, 11])


def test_corrupt_run_and_unrelated_directory_are_left_alone(create_run, tmp_path):
    runs = [create_run(seed, 4 * seed) for seed in range(4)]
    (runs[2].path / "summary.json").write_text("{")
    renamed_run = runs[3].path.rename(tmp_path / "median_inhouse")
    expected_scalars = read_scalars(renamed_run)
    write_median_curves(runs[:1], tmp_path)
    assert read_scalars(renamed_run) == expected_scalars
    assert read_quartiles(tmp_path / "median_inhouse_2") == pytest.approx([2, 4, 8])


def test_nothing_is_written_outside_log_directory(create_run, tmp_path):
    runs = [create_run(0, 0), create_run(1, 0)]
    write_median_curves(runs[:1], runs[0].path)
    assert not list(tmp_path.glob("median*"))
