import json
import math
import sys

import pytest

from mountaincar_ppo import InputError, check_lockstep
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.lockstep_results import (
    StoredLockstepResult,
    get_compared_settings,
    iter_lockstep_tables,
)
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import find_runs
from mountaincar_ppo.runs.provenance import get_installed_versions
from mountaincar_ppo.runs.run import Run
from tests.helpers import SMALL_SETTINGS, train_in_process


def find_tables(directory):
    (ranking,) = rank_groups(group_runs(find_runs(directory)))
    return list(iter_lockstep_tables(ranking, directory))


@pytest.fixture
def matching_result(trained_runs):
    sb3_run, inhouse_run = Run(trained_runs["ppo"]), Run(trained_runs["inhouse"])
    return StoredLockstepResult(
        env=sb3_run.config.env,
        settings=get_compared_settings(sb3_run.config),
        seed=0,
        checksums=sb3_run.code_version.training | inhouse_run.code_version.training,
        versions=get_installed_versions(),
        passed=True,
        message="agree",
        stages={"gradient": (1e-6, 1e-4)},
    )


@pytest.mark.parametrize("algos", [["ppo", "inhouse"], ["inhouse"]])
@pytest.mark.parametrize(
    ("field", "key"),
    [
        ("settings", "gamma"),
        ("checksums", "inhouse/"),
        ("checksums", "sb3/"),
        ("versions", "torch"),
    ],
)
def test_result_requires_same_settings_and_code(
    matching_result, copy_run, tmp_path, algos, field, key
):
    for algo in algos:
        copy_run(algo)
    update = {field: getattr(matching_result, field) | {key: "other"}}
    matching_result.model_copy(update=update).save(tmp_path)
    assert find_tables(tmp_path) == []

    matching_result.save(tmp_path)
    (table,) = find_tables(tmp_path)
    assert (table.rows, table.conclusion) == ([["gradient", "1.0e-06", "1e-04", "ok"]], "agree")


def test_passing_seed_does_not_hide_failing_seed(matching_result, copy_run, tmp_path):
    copy_run("inhouse")
    update = {"passed": False, "message": "differ", "stages": {"gradient": (math.inf, 1e-4)}}
    matching_result.model_copy(update=update | {"seed": 1}).save(tmp_path)
    matching_result.save(tmp_path)
    (table,) = find_tables(tmp_path)
    assert (table.rows, table.conclusion) == ([["gradient", "inf", "1e-04", "DIFFERS"]], "differ")


def test_corrupt_result_is_rejected(matching_result, copy_run, tmp_path):
    copy_run("inhouse")
    matching_result.save(tmp_path)
    next((tmp_path / "lockstep").iterdir()).write_text("{")
    with pytest.raises(InputError, match=r"_seed0\.json is corrupt"):
        find_tables(tmp_path)


def test_check_lockstep_stores_result_with_version_of_custom_wrapper(tmp_path, monkeypatch):
    source = "import gymnasium\n\nclass Identity(gymnasium.Wrapper):\n    pass\n"
    (tmp_path / "lockstep_wrapper.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    settings = SMALL_SETTINGS | {"env_wrapper": "lockstep_wrapper.Identity"}
    log_directory = tmp_path / "logs"

    check_lockstep(hyperparams=settings, log_folder=log_directory)
    run = train_in_process(log_directory, n_timesteps=64, **settings)
    del sys.modules["lockstep_wrapper"]

    (table,) = find_tables(run.path.parent)
    assert table.conclusion == "SB3 PPO and In-house PPO agree at every stage."
    version = run.code_version.model_dump()
    assert "lockstep_wrapper.py" in version["training"]
    version["training"]["lockstep_wrapper.py"] = "edited"
    run.write("code_version.json", json.dumps(version).encode())
    assert find_tables(log_directory) == []


def test_check_lockstep_rejects_unwritable_log_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to the log directory"):
        check_lockstep(log_folder=tmp_path / "file")
