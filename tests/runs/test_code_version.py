"""Runs from before and after an edit are never pooled, and runs of the same code always are."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mountaincar_ppo import TrainingError, conclude, results, resume, train
from mountaincar_ppo.envs.file_tracking import FileTracker
from mountaincar_ppo.reports.compare_runs import create_runs_report
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.run_store import RunStore
from tests.helpers import ROOT, read_csv_rows, read_directory_tree, run_command

TINY_SETTINGS = {"n_timesteps": 64, "n_steps": 32, "batch_size": 32, "n_epochs": 1, "net_arch": [4]}
PROJECT_FILES = {
    "my_env.py": """
        import os
        from pathlib import Path
        import gymnasium as gym
        import numpy as np
        import constants
        from tests.stateful_envs import PointEnv

        class ScenarioEnv(PointEnv):
            n_total_steps = 0

            def reset(self, *, seed=None, options=None):
                result = super().reset(seed=seed)
                paths = sorted(Path("scenarios").glob("*.txt"))
                self.price = float(paths[self.np_random.integers(len(paths))].read_text())
                return result

            def step(self, action):
                self.n_total_steps += 1
                assert self.n_total_steps != int(os.environ.get("FAIL_AT_STEP", 0))
                observation, reward, *rest = super().step(action)
                noise = np.random.default_rng().normal(0, 1e-3)
                return observation, constants.SCALE * self.price * reward + noise, *rest

        gym.register("Scenario-v0", ScenarioEnv, max_episode_steps=4)
    """,
    "my_wrapper.py": """
        import gymnasium as gym

        def add_bonus(env):
            return gym.wrappers.TransformReward(env, lambda reward: reward + 1)
    """,
    "constants.py": "SCALE = 1",
    **{f"scenarios/{index}.txt": "1" for index in range(3)},
}
WRAPPER_OVERRIDES = {"env_wrapper": "my_wrapper.add_bonus"}
pytestmark = pytest.mark.filterwarnings("ignore:.*env_version", "ignore:.*curriculum")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mountaincar_ppo.reports.compare_runs.MAX_PLOTTED_TASKS", 0)
    Path("scenarios").mkdir()
    for name, source in PROJECT_FILES.items():
        Path(name).write_text(textwrap.dedent(source))


def edit_file(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def train_seed(seed, overrides=None, **options):
    hyperparams = TINY_SETTINGS | (overrides or {})
    return train("inhouse", env="my_env:Scenario-v0", seed=seed, hyperparams=hyperparams, **options)


def get_rankings(directory="logs", **options):
    tables = create_runs_report(Path(directory), **options).tables
    return [table for table in tables if table.columns[0] == "#"]


def test_each_edit_to_env_source_or_data_creates_new_task():
    train_seed([0, 1])
    edit_file("scenarios/2.txt", "1", "1.001")
    train_seed(2)
    edit_file("constants.py", "1", "1.001")
    train_seed(3)
    Path("scenarios/3.txt").write_text("1")
    train_seed(4)
    assert [row["env_version"] for row in results()] == [1, 1, 2, 3, 4]
    titles = [table.title for table in get_rankings()]
    assert len({title.partition("; environment ")[2][:6] for title in titles}) == 4


def test_moved_project_with_other_line_endings_is_same_version(tmp_path, monkeypatch):
    (first,) = train_seed(0, log_folder=tmp_path / "logs")
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_suffix(".moved")))
    edit_file("my_env.py", "\n", "\r\n")
    conclusion = conclude([first, *train_seed(1)])
    assert [len(table.rows) for table in conclusion.tables] == [1]


def test_wrapper_edit_adds_row_and_prevents_reuse():
    (path,) = train_seed(0, WRAPPER_OVERRIDES)
    config = Run(path).config
    assert RunStore(Path("logs")).find_or_create([config]) == [Run(path)]
    edit_file("my_wrapper.py", "+ 1", "+ 20")
    train_seed(1, WRAPPER_OVERRIDES)
    train_seed(2)
    (ranking,) = get_rankings()
    assert sorted("(code " in row[1] for row in ranking.rows) == [False, True, True]
    assert RunStore(Path("logs")).find_or_create([config]) != [Run(path)]


def test_trust_evaluates_all_versions_on_current_env():
    train_seed(0, final_eval_episodes=5)
    edit_file("constants.py", "1", "100")
    train_seed(0)
    before = read_directory_tree(Path("logs"))
    run_command("compare", "runs", "--trust", "--out", "report", cwd=".")
    rows = Path("report/groups.csv").read_text(encoding="utf-8-sig").splitlines()[1:]
    assert ["trained on environment" in row for row in rows] == [True, True]
    assert read_directory_tree(Path("logs")) == before
    scores = [float(row["score"]) for row in read_csv_rows(Path("report/runs.csv"))]
    assert scores[0] == pytest.approx(scores[1], rel=0.05)


def test_evaluate_names_changed_files():
    train_seed(0, WRAPPER_OVERRIDES)
    edit_file("scenarios/1.txt", "1", "1.5")
    output = run_command("evaluate", "--trust", "--vec-env", "subproc", cwd=".").stdout
    assert "over 20 episodes" in output
    assert "was trained: scenarios/1.txt." in output


def test_runs_with_different_evaluation_episodes_are_ranked_separately():
    paths = [*train_seed(0, final_eval_episodes=3), *train_seed(1, final_eval_episodes=4)]
    assert len(get_rankings()) == 2
    assert [Run(path).baseline.random.episodes for path in paths] == [3, 4]


def test_run_resumes_after_bug_fix_with_new_version(monkeypatch):
    monkeypatch.setenv("FAIL_AT_STEP", "40")
    with pytest.raises(TrainingError):
        train_seed(0)
    monkeypatch.delenv("FAIL_AT_STEP")
    edit_file("constants.py", "1", "1.5")
    with pytest.warns(UserWarning, match="another version of the code|not exact"):
        resume("logs", trust=True)
    train_seed(1)
    (ranking,) = get_rankings()
    assert len(ranking.rows) == 2


def test_trainer_edit_adds_row_within_one_process():
    for name in ("mountaincar_ppo", "wrappers", "callbacks"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.nb?"))
    for name in ("train.py", "hyperparams.yml"):
        shutil.copy(ROOT / name, name)
    source = f"""
        from pathlib import Path
        from mountaincar_ppo import conclude, train

        def train_seed(seed):
            settings = {TINY_SETTINGS} | {{"max_episode_steps": 5}}
            return train("inhouse", seed=seed, hyperparams=settings, final_eval_episodes=2)

        paths = train_seed([0, 1])
        with Path("mountaincar_ppo/inhouse/losses.py").open("a") as file:
            file.write("print('edited')")
        paths += train_seed(2)
        print(sorted(row[2][-1] for row in conclude(paths).tables[0].rows))
    """
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    process = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert process.stdout == "edited\n['1', '2']\n", process.stderr


def test_conclude_requires_neither_env_nor_trust():
    (path,) = train_seed(0)
    Path("my_env.py").unlink()
    assert conclude([path]).verdict.startswith("Better than random")


@pytest.mark.filterwarnings("ignore:.*version")
def test_format_4_runs_are_ranked_separately_and_resume():
    logs = shutil.copytree(ROOT / "tests/fixtures/format_4_custom", Path("logs"))
    finished = [row for row in results() if row["status"] == "finished"]
    assert [(row["seed"], row["env_version"]) for row in finished] == [(0, 1), (1, 1), (2, 2)]
    assert Run(logs / "price_2_seed2").baseline.random.shaped_return == pytest.approx(-7.085735)
    assert len(resume(logs, trust=True)) == 2
    assert sorted(len(ranking.rows) for ranking in get_rankings()) == [1, 1, 2]
    assert len(get_rankings(trust=True)) == 1


def test_run_that_reuses_baseline_records_only_files_of_env():
    first, second = map(Run, train_seed([0, 1]))
    assert first.summary.baseline == second.summary.baseline  # The rewards have unseeded noise.
    assert second.code_version.environment.keys() == first.code_version.environment.keys()
    shutil.rmtree(first.path)
    assert second.code_version.is_current(second.config)


def test_numba_cache_is_not_data_of_env():
    paths = [Path(name) for name in ("step.py315.nbi", "step.py315.1.nbc", "prices.csv")]
    for path in paths:
        path.touch()
    with FileTracker(Path("run")) as tracker:
        for path in paths:
            path.read_bytes()
    assert list(tracker.get_checksums(is_env_file=True)) == ["prices.csv"]
