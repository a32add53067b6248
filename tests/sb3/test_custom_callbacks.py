"""SB3's callbacks and Gymnasium's wrappers behave in a run as in a plain SB3 script."""

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.figure import Figure as Plot
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common import callbacks as sb3
from stable_baselines3.common import logger
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from mountaincar_ppo import InputError, load_policy, train
from mountaincar_ppo.envs.custom_wrappers import iter_wrappers
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.envs.training_envs import open_training_envs
from mountaincar_ppo.runs.callback_summaries import RESERVED_TAGS
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.callback_serialization import serialize_callbacks
from mountaincar_ppo.training.worker import RunPayload, train_run
from tests.helpers import SEED, create_config, get_nonconforming_env_id, read_scalars

pytestmark = pytest.mark.usefixtures("in_process")

ENV, STEPS = get_nonconforming_env_id("SliderEnv"), 64
THERMOSTAT_ENV = get_nonconforming_env_id("ThermostatEnv")
PPO_KWARGS = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
SETTINGS = PPO_KWARGS | {"n_timesteps": STEPS, "net_arch": [4], "normalize": True}


def train_project_run(directory, callback=None, algo="ppo", env=ENV, **overrides):
    names, objects = serialize_callbacks(callback)
    config = create_config(algo, env=env, eval_freq=32, callback=names, **SETTINGS | overrides)
    (run,) = create_runs(directory, [config])
    assert train_run(run.path, RunPayload(callback_objects=objects)) is None
    return run


def train_plain_sb3(directory, callback=None, wrapper=None):
    env = VecNormalize(make_vec_env(ENV, wrapper_class=wrapper))
    model = PPO("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=SEED, **PPO_KWARGS)
    model.set_logger(logger.configure(str(directory), ["tensorboard"]))
    model.learn(STEPS, callback)
    model.logger.dump(model.num_timesteps)
    return model


def assert_same_training(run, model):
    assert run.summary.timesteps == model.num_timesteps
    final = run.read_arrays("final.npz")
    for name, weights in model.policy.state_dict().items():
        np.testing.assert_allclose(final[name], weights, atol=1e-6)


def create_eval_callback(directory, **options):
    env = VecNormalize(make_vec_env(ENV, seed=5), training=False)
    return sb3.EvalCallback(env, eval_freq=16, n_eval_episodes=2, log_path=directory, **options)


class RecordAllTypesCallback(sb3.BaseCallback):
    """Records every type in SB3's TensorBoard guide except `Video`, which needs moviepy."""

    def _on_training_start(self):
        values = logger.HParam({"algorithm": "PPO", "gamma": 0.5}, {"train/value_loss": 0.0})
        self.logger.record("hparams", values)

    def _on_step(self):
        self.logger.record("custom/calls", self.n_calls)
        return True

    def _on_rollout_end(self):
        self.logger.record("custom/image", logger.Image(np.zeros((2, 2, 3)), "HWC"))
        self.logger.record("custom/figure", logger.Figure(Plot((1, 1)), close=False))
        (output,) = self.logger.output_formats
        output.writer.add_text("direct", "a value", self.num_timesteps)
        output.writer.add_scalar("train/laps", 3, self.num_timesteps)
        output.writer.flush()


CALLBACKS = {
    "custom": lambda directory: RecordAllTypesCallback(),
    "Checkpoint": lambda directory: sb3.CheckpointCallback(32, directory, save_vecnormalize=True),
    "Eval": lambda directory: create_eval_callback(directory, best_model_save_path=directory),
    "ProgressBar": lambda directory: sb3.ProgressBarCallback(),
    "List": lambda directory: sb3.CallbackList(
        [RecordAllTypesCallback(), create_eval_callback(directory)]
    ),
    "RewardThreshold": lambda directory: create_eval_callback(
        directory, callback_on_new_best=sb3.StopTrainingOnRewardThreshold(-999)
    ),
    "EveryNTimesteps": lambda directory: sb3.EveryNTimesteps(
        20, sb3.CheckpointCallback(1, directory)
    ),
    "LogEveryNTimesteps": lambda directory: sb3.LogEveryNTimesteps(20),
    "MaxEpisodes": lambda directory: sb3.StopTrainingOnMaxEpisodes(4),
    "NoModelImprovement": lambda directory: create_eval_callback(
        directory, callback_after_eval=sb3.StopTrainingOnNoModelImprovement(0)
    ),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_builtin_callback_matches_plain_sb3(tmp_path, name):
    run_outputs, sb3_outputs = tmp_path / "run", tmp_path / "sb3"
    run = train_project_run(tmp_path / "logs", CALLBACKS[name](run_outputs))
    assert_same_training(
        run, train_plain_sb3(tmp_path / "tensorboard", CALLBACKS[name](sb3_outputs))
    )
    assert {path.name for path in run_outputs.glob("*")} == {
        path.name for path in sb3_outputs.glob("*")
    }

    run_scalars, sb3_scalars = read_scalars(run.path), read_scalars(tmp_path / "tensorboard")
    for tag in sb3_scalars:
        if tag.startswith("eval/"):
            np.testing.assert_allclose(run_scalars[f"callback/{tag}"], sb3_scalars[tag], atol=1e-4)
        elif tag.startswith("custom/") or tag in ("direct/text_summary", "train/laps"):
            assert run_scalars[tag] == sb3_scalars[tag]
    for tag in RESERVED_TAGS & run_scalars.keys():
        steps = [step for step, _ in run_scalars[tag]]
        assert len(set(steps)) == len(steps)
    assert len(run_scalars.get("time/fps", [])) == len(run.read_updates()["step"])


WRAPPERS = [
    ("ClipReward", {"min_reward": -1}, None),
    ("DelayObservation", {"delay": 2}, None),
    ("DtypeObservation", {"dtype": "float64"}, None),
    ("FlattenObservation", {}, None),
    ("MaxAndSkipObservation", {"skip": 2}, None),
    ("NormalizeReward", {}, None),
    ("OrderEnforcing", {}, None),
    ("PassiveEnvChecker", {}, None),
    ("RecordEpisodeStatistics", {"stats_key": "custom"}, None),
    ("RepeatAction", {"num_repeats": 2}, None),
    ("RescaleAction", {"min_action": -3, "max_action": 3}, None),
    ("RescaleObservation", {"min_obs": -1, "max_obs": 1}, None),
    ("ReshapeObservation", {"shape": [2]}, None),
    ("StickyAction", {"repeat_action_probability": 0.5}, None),
    ("TimeAwareObservation", {}, None),
    ("TimeLimit", {"max_episode_steps": 5}, None),
    ("Autoreset", {}, None),
    ("TransformAction", {"func": np.negative, "action_space": None}, None),
    ("TransformObservation", {"func": np.tanh, "observation_space": None}, None),
    ("TransformReward", {"func": np.tanh}, None),
    ("ClipAction", {}, "the wrapper .*ClipAction gives it .* finite float bounds"),
    ("NormalizeObservation", {}, "NormalizeObservation, whose statistics are not saved"),
    ("RecordVideo", {"video_folder": "{run}"}, "RecordVideo could not be built: .*render_mode"),
]


def apply_wrapper(env, index):
    """Apply `WRAPPERS[index]`. A settings file cannot hold a function or a tuple."""
    name, arguments, _ = WRAPPERS[index]
    arguments = {
        key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()
    }
    return getattr(gym.wrappers, name)(env, **arguments)


@pytest.mark.parametrize("index", range(len(WRAPPERS)), ids=[name for name, *_ in WRAPPERS])
def test_gymnasium_wrapper_matches_plain_sb3_or_is_rejected(tmp_path, index):
    name, arguments, expected_error = WRAPPERS[index]
    if expected_error:
        wrapper = {"env_wrapper": {f"gymnasium.wrappers.{name}": arguments}}
        with pytest.raises(InputError, match=expected_error):
            train(env=ENV, hyperparams=wrapper, log_folder=tmp_path / "logs")
        assert not (tmp_path / "logs").exists()
        return
    wrapper = {f"{__name__}.apply_wrapper": {"index": index}}
    run = train_project_run(tmp_path, env_wrapper=wrapper, rescale_actions=False)
    assert_same_training(
        run,
        train_plain_sb3(tmp_path / "tensorboard", wrapper=lambda env: apply_wrapper(env, index)),
    )
    assert run.summary.score.length == 12
    assert not EnvChecker().check(Task.from_config(run.config)).wrappers_modify_env


@pytest.mark.parametrize("normalize", [True, "reward", False])
@pytest.mark.parametrize("wrapped", [False, True])
def test_eval_callback_uses_training_normalization_and_env_units(tmp_path, normalize, wrapped):
    env = make_vec_env(THERMOSTAT_ENV, seed=0)
    eval_env = VecNormalize(env, training=False) if wrapped else env
    callback = sb3.EvalCallback(eval_env, eval_freq=STEPS)
    # At this learning rate, the policy that the callback evaluated equals the final one.
    overrides = {"normalize": normalize, "learning_rate": 1e-12, "init": "article"}
    run = train_project_run(tmp_path, callback, env=THERMOSTAT_ENV, **overrides)
    ((_, logged),) = read_scalars(run.path)["callback/eval/mean_reward"]
    policy, returns, observations = load_policy(run.path), [], env.reset()
    while len(returns) < 5:
        actions, _ = policy.predict(observations, deterministic=True)
        observations, _, (done,), (info,) = env.step(actions)
        returns += [info["episode"]["r"]] if done else []
    assert logged == pytest.approx(np.mean(returns), abs=0.02)


@pytest.mark.parametrize(("algo", "model_class"), [("ppo", PPO), ("ppo_lstm", RecurrentPPO)])
def test_checkpoint_predicts_actions_in_env_units(tmp_path, algo, model_class):
    overrides = {"normalize": False, "learning_rate": 1e-12, "init": "article"}
    if algo == "ppo_lstm":
        overrides["lstm_hidden_size"] = 4
    callback = sb3.CheckpointCallback(STEPS, tmp_path)
    run = train_project_run(tmp_path, callback, algo, THERMOSTAT_ENV, **overrides)
    states = np.random.default_rng(0).normal(size=(20, 2))
    saved, _ = model_class.load(tmp_path / f"rl_model_{STEPS}_steps.zip").predict(
        states, None, None, True
    )
    final, _ = load_policy(run.path).predict(states, deterministic=True)
    np.testing.assert_allclose(saved, final, atol=1e-4)
    # Without rescaling, every action would be clipped to 10.7, and each step would cost 0.93.
    assert not np.allclose(run.read_episodes()["raw_return"], -0.93 * 12)
    assert run.read_updates()["approx_kl"] == pytest.approx(0, abs=1e-6)


def test_callback_hparams_are_merged_into_run_hparams(tmp_path):
    accumulator = EventAccumulator(
        str(train_project_run(tmp_path, RecordAllTypesCallback()).path)
    ).Reload()
    (content,) = accumulator.PluginTagToContent("hparams").values()
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert hparams["algorithm"].string_value == "PPO"
    assert (hparams["gamma"].number_value, hparams["callback/gamma"].number_value) == (0.99, 0.5)


@pytest.mark.parametrize("algo", ["ppo", "trpo", "ppo_lstm"])
def test_reserved_tags_cover_all_builtin_tags(trained_runs, algo):
    assert read_scalars(trained_runs[algo]).keys() - RESERVED_TAGS == {
        "_hparams_/session_start_info"
    }


@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
def test_builtin_wrappers_do_not_shadow_env_attributes(algo):
    overrides = {"step_penalty": 1, "timeout_is_terminal": True, "env_wrapper": "gymnasium.Wrapper"}
    config = create_config(algo, env=THERMOSTAT_ENV, **overrides)
    with open_training_envs(config) as (env,), Task.from_config(config).make() as evaluation_env:
        layers = [*iter_wrappers(env), *iter_wrappers(evaluation_env)]
    names = {name for layer in layers for name in dir(layer) if not name.startswith("_")}
    assert all(name.endswith("_so_far") for name in names - set(dir(gym.Wrapper(env))))
