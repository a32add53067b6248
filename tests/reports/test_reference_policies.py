from mountaincar_ppo.envs.mountain_car import (
    ARTICLE_TASK,
    ZERO_ACTION_POLICY,
    get_task_metadata,
)
from mountaincar_ppo.envs.value_iteration import (
    ValueIterationPolicy,
)
from mountaincar_ppo.reports import reference_policies


def test_reference_returns_are_cached_and_recomputed_if_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(reference_policies, "CACHE_DIRECTORY", tmp_path)
    solved_penalties = []

    def solve_task(task):
        solved_penalties.append(task.step_penalty)
        return ValueIterationPolicy(task.step_penalty, horizon=2, grid_size=5)

    def get_zero_action_return(step_penalty):
        task = ARTICLE_TASK._replace(step_penalty=step_penalty, max_episode_steps=2)
        metadata = get_task_metadata(task)._replace(
            solve=solve_task, simple_policies={"zero": ZERO_ACTION_POLICY}
        )
        return reference_policies.get_reference_returns(task, metadata, 2).returns["zero"]

    assert [get_zero_action_return(penalty) for penalty in (1, 2, 1)] == [-2, -4, -2]
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:99])
    assert get_zero_action_return(1) == -2
    assert solved_penalties == [1, 2, 1]
