"""The diagnosis of a script's runs, from synthetic episode logs."""

import pytest

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.reports.script_results import diagnose_script
from mountaincar_ppo.runs.discovery import create_script_runs
from mountaincar_ppo.runs.logger import RunLogger
from mountaincar_ppo.runs.script_runs import ScriptRunConfig
from mountaincar_ppo.runs.tensorboard import encode_layout_event
from tests.helpers import MOUNTAIN_CAR

FAILURE, SUCCESS = Episode(-50, -20, 300, False), Episode(70, 85, 150, True)


def create_finished_run(directory, episodes, env=MOUNTAIN_CAR, time_limit=300):
    task = {
        "env": env,
        "step_penalty": 0.0,
        "max_episode_steps": time_limit,
        "own_time_limit": time_limit,
    }
    names = {"script": "ppo.py", "arguments": (), "checksum": "0", "preset": "default"}
    (run,) = create_script_runs(directory, [ScriptRunConfig(seed=0, **task, **names)])
    with RunLogger(run.path, encode_layout_event()) as logs:
        for number, episode in enumerate(episodes, start=1):
            logs.log_episode(300 * number, episode)
        logs.sync()
    run.finish(300 * len(episodes))
    return run


@pytest.mark.parametrize(
    ("episodes", "normalizes", "learned", "expected_text"),
    [
        ([FAILURE] * 50, False, False, "in any of 50 training episodes. Normalize the"),
        ([FAILURE] * 50, True, False, "Resample the exploration noise"),
        ([SUCCESS] * 40 + [FAILURE] * 10, True, False, "40 of 50 training episodes. Try 45,000"),
        ([FAILURE] * 10, True, False, "3,000 steps; the preset uses 15,000"),
        ([FAILURE] * 40 + [SUCCESS] * 10, False, True, "mostly reach the goal"),
        ([SUCCESS] * 2, False, None, "do not show"),
    ],
)
def test_diagnosis_uses_final_episodes(tmp_path, episodes, normalizes, learned, expected_text):
    outcome, text = diagnose_script([create_finished_run(tmp_path, episodes)], normalizes, 15_000)
    assert outcome is learned
    assert expected_text in text


@pytest.mark.parametrize(("episode_return", "learned"), [(-200, True), (-1250, False)])
def test_diagnosis_without_success_signal_compares_with_random_policy(
    tmp_path, episode_return, learned
):
    run = create_finished_run(
        tmp_path, [Episode(episode_return, episode_return, 200, None)] * 30, "Pendulum-v1", 200
    )
    assert diagnose_script([run], True, 9_000)[0] is learned
