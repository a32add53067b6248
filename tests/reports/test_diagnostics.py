import numpy as np
import pytest

from mountaincar_ppo.envs.baselines import Baseline
from mountaincar_ppo.reports.diagnostics import diagnose_run, find_collapse
from mountaincar_ppo.runs.run import Run
from tests.helpers import get_nonconforming_env_id

pytestmark = pytest.mark.usefixtures("in_process")

COLLAPSING_SUCCESSES = [0] * 10 + [1] * 10 + [0] * 10


def write_training_curve(run, successes):
    """Replace the run's episodes. A success has a return of 80, and a failure -30."""
    rows = [
        f"{100 * number},0,{90 if success else 0},{101 if success else 300},{success}"
        for number, success in enumerate(successes, start=1)
    ]
    lines = ["step,shaped_return,raw_return,length,success", *rows, ""]
    run.write("episodes.csv", "\n".join(lines).encode())
    run.finish(run.summary.model_copy(update={"episodes": len(rows)}))
    run.write_arrays("best.npz", {"other": np.zeros(1)})
    return Run(run.path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"preset": "article"},
            "It never reached the goal in any of 4 training episodes."
            " Try --hyperparams normalize:true",
        ),
        (
            {"n_successes": 1, "kl": 0.3, "learning_rate": 0.1},
            "It reached the goal in 1 of 4 training episodes. Its updates were too large:"
            " mean approx_kl 0.3. Try --hyperparams learning_rate:0.02",
        ),
        (
            {"n_successes": 2, "std": 0.05, "ent_coef": 0},
            "It reached the goal in 2 of 4 training episodes. Exploration collapsed:"
            " std decreased from 1 to 0.05. Try --hyperparams ent_coef:0.01",
        ),
    ],
)
def test_diagnosis_suggests_override_for_each_problem(create_fake_run, options, expected):
    assert diagnose_run(create_fake_run(-30, success_rate=0.0, **options)) == expected


def test_solved_run_has_no_diagnosis(create_fake_run):
    assert diagnose_run(create_fake_run(85, success_rate=0.95, std=0.05, kl=0.3)) is None
    assert diagnose_run(create_fake_run(85, success_rate=0.94, n_successes=1))


def test_stopped_run_has_no_diagnosis(create_fake_run):
    run = create_fake_run(-30, success_rate=0.0)
    run.finish(run.summary.model_copy(update={"timesteps": 4}))
    assert diagnose_run(Run(run.path)) is None


def test_diagnosis_without_success_criterion_uses_random_baseline(create_fake_run):
    options = {"env": "Pendulum-v1", "normalize": False, "n_timesteps": 64}
    assert diagnose_run(create_fake_run(-150, **options)) is None
    assert diagnose_run(create_fake_run(-1400, **options)) == (
        "Its final policy is no better than random. Try -n 98304 --hyperparams normalize:true"
    )


def test_diagnosis_below_reward_threshold_suggests_preset_budget(create_fake_run):
    pytest.importorskip("Box2D")
    run = create_fake_run(-40, return_std=90, env="LunarLanderContinuous-v3", n_timesteps=200_000)
    assert diagnose_run(run) == (
        "It is better than random, but its raw return of -40 is below the reward threshold of 200."
        " Try -n 999424"
    )


def test_diagnosis_detects_too_short_time_limit(create_fake_run):
    run = create_fake_run(-6, success_rate=0.0, max_episode_steps=60)
    assert "max_episode_steps:134" in diagnose_run(run)


def test_diagnosis_detects_unscaled_action_bounds(create_fake_run):
    run = create_fake_run(-99, env=get_nonconforming_env_id("ThermostatEnv"), rescale_actions=False)
    # A run on a custom environment stores its own baseline.
    baseline = Baseline(random=run.summary.eval)
    run.finish(run.summary.model_copy(update={"baseline": baseline}))
    assert diagnose_run(Run(run.path)).endswith("rescale_actions:true")


def test_diagnosis_of_collapse_does_not_suggest_more_steps(create_fake_run):
    run = write_training_curve(create_fake_run(-30, success_rate=0.0), COLLAPSING_SUCCESSES)
    assert diagnose_run(run) == (
        "It learned and then collapsed: the mean return of 10 training episodes was 80 at step"
        " 2,000, and -30 at the end. `evaluate.py --load-best` evaluates the best model."
        " Try --hyperparams learning_rate:lin_0.0003"
    )


@pytest.mark.parametrize("successes", [[0, 1] * 10 + [0] * 10, [0] * 10 + [1] * 20])
def test_collapse_requires_learning_followed_by_drop(create_fake_run, successes):
    run = write_training_curve(create_fake_run(-30, success_rate=0.0), successes)
    assert find_collapse(run) is None


@pytest.mark.parametrize("options", [{}, {"n_timesteps": 2048}])
def test_diagnosis_names_stochastic_gap_instead_of_more_steps(create_fake_run, options):
    failed_run = create_fake_run(-3, success_rate=0.0, n_successes=1, **options)
    assert "Try -n " in diagnose_run(failed_run)

    diagnosis = diagnose_run(write_training_curve(failed_run, [0] * 10 + [1] * 10))

    assert "is 90 in the last 10 training episodes (stochastic)" in diagnosis
    assert "-3 in the final evaluation (deterministic)" in diagnosis
    assert "evaluate.py --stochastic" in diagnosis
    assert " -n " not in diagnosis


def test_diagnosis_suggests_disabling_deliberate_bugs(create_fake_run):
    run = create_fake_run(-60, success_rate=0.0, preset="listing", normalize=True)
    diagnosis = diagnose_run(write_training_curve(run, COLLAPSING_SUCCESSES))
    assert diagnosis.count("deliberate bug") == 2
    assert diagnosis.endswith("--hyperparams timeout_is_terminal:false store_clipped_actions:false")


def test_diagnosis_of_discrete_actions_omits_gaussian_settings(create_fake_run):
    run = create_fake_run(-30, success_rate=0.0, std="")
    run.write_arrays("final.npz", {"action_low": np.array(0), "action_high": np.array(9)})
    assert diagnose_run(run).endswith("4 training episodes. Try -n 300000")
    run = write_training_curve(run, [0] * 10 + [1] * 10)
    assert diagnose_run(run).endswith("A lower ent_coef narrows the gap.")


def test_diagnosis_of_generic_algorithm_omits_ppo_settings(create_fake_run):
    run = create_fake_run(-30, algo="a2c", normalize=True, success_rate=0.0, std=0.01, kl=0.3)
    assert diagnose_run(run).endswith("4 training episodes. Try -n 300000")
    collapsed_run = write_training_curve(run, COLLAPSING_SUCCESSES)
    assert diagnose_run(collapsed_run).endswith("best model. Try a lower learning_rate.")
    exploring_run = write_training_curve(run, [0] * 10 + [1] * 10)
    assert diagnose_run(exploring_run).endswith("in the final evaluation (deterministic).")
