import pytest

from mountaincar_ppo.envs.policy_evaluation import EvaluationResult
from mountaincar_ppo.reports.grouping import group_runs
from mountaincar_ppo.reports.ranking import rank_groups
from mountaincar_ppo.runs.discovery import find_runs
from mountaincar_ppo.runs.run import Summary
from mountaincar_ppo.training.run_store import RunStore
from tests.helpers import copy_run_with_overrides, create_config, create_trainer


@pytest.fixture
def create_ranking(trained_runs, tmp_path):
    """Add runs with the given returns by gamma, and rank all runs. None is a failed seed."""

    def create_ranking(returns_by_gamma):
        for gamma, returns in returns_by_gamma.items():
            for seed, value in enumerate(returns):
                path = tmp_path / f"{gamma}_{seed}"
                copy_run_with_overrides(
                    trained_runs["inhouse"], path, value, gamma=gamma, seed=seed
                )
                if value is None:
                    (path / "summary.json").rename(path / "error.txt")
        (ranking,) = rank_groups(group_runs(find_runs(tmp_path)))
        return ranking

    return create_ranking


@pytest.fixture
def create_fake_run(tmp_path):
    """Create a finished run with synthetic logs, since real training varies between CPUs."""

    def create_fake_run(
        mean_return, success_rate=None, return_std=0.0, n_successes=0, std=1.0, kl=0.01, **settings
    ):
        (run,) = RunStore(tmp_path).create([create_config(**settings)])
        episodes = "".join(f"{step},0,0,1,{int(step < n_successes)}\n" for step in range(4))
        run.write(
            "episodes.csv", f"step,shaped_return,raw_return,length,success\n{episodes}".encode()
        )
        updates = f"step,seconds,last10_return,best_return,std,approx_kl\n4,1,0,0,{std},{kl}\n"
        run.write("updates.csv", updates.encode())
        run.write_arrays("final.npz", create_trainer(run.config).get_parameters())
        result = EvaluationResult(
            mean_return, mean_return, 1, success_rate, return_std, return_std, 0, 100
        )
        identity = run.config.get_identity()
        timesteps = run.config.settings.n_timesteps
        run.finish(
            Summary(**identity, timesteps=timesteps, train_seconds=1, episodes=4, eval=result)
        )
        return run

    return create_fake_run
