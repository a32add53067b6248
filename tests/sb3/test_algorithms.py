"""Any SB3 algorithm, a custom subclass and `policy_kwargs`. Plain SB3 is the oracle."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

from mountaincar_ppo import InputError, conclude, evaluate, load_policy, results, train
from mountaincar_ppo.config.algorithms import ALGORITHMS
from mountaincar_ppo.config.presets import Presets
from mountaincar_ppo.envs.spaces import Spaces
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.sb3.model_builder import check_model
from mountaincar_ppo.training.planning import plan_training
from mountaincar_ppo.training.worker import train_run
from tests.helpers import create_config, create_trainer, read_scalars
from tests.interruption import train_until

PENDULUM, CARTPOLE = "Pendulum-v1", "CartPole-v1"
TASK = {"n_timesteps": 128, "max_episode_steps": 20}
OFF_POLICY = {"learning_starts": 100, "batch_size": 8, "buffer_size": 500, "train_freq": 4}
NETWORK = {"policy_kwargs": {"net_arch": [8]}}
ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "net_arch": [8], "n_envs": 1}
KL_PENALTY = "examples.ppo_kl_penalty.KlPenaltyPPO"
GENERIC_ALGORITHMS = [name for name, algorithm in ALGORITHMS.items() if algorithm.is_generic]


class DoublingExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, width):
        super().__init__(observation_space, width)
        self.layer = torch.nn.Linear(observation_space.shape[0], width)
        self.scale = 2 / float(observation_space.high.max())

    def forward(self, observations):
        return self.layer(self.scale * observations)


def create_run(directory, algo, env=PENDULUM, **settings):
    config = create_config(algo, env=env, final_eval_episodes=2, **TASK | settings)
    return create_runs(directory, [config])[0]


def train_briefly(directory, algo, env=PENDULUM, **settings):
    run = create_run(directory, algo, env, **settings)
    assert train_run(run.path) is None
    return run


def assert_same_weights(run, model):
    parameters = run.read_arrays("final.npz")
    for name, tensor in model.policy.state_dict().items():
        np.testing.assert_array_equal(parameters[name], tensor, name)


@pytest.mark.parametrize(
    ("algo", "algorithm_class", "env_id"),
    [("sac", SAC, PENDULUM), ("dqn", DQN, CARTPOLE), ("td3", TD3, PENDULUM)],
)
def test_weights_equal_plain_sb3_script(tmp_path, algo, algorithm_class, env_id):
    noise_settings, kwargs = {}, {}
    if algo == "td3":
        noise_settings = {"noise_type": "normal", "noise_std": 0.3}
        kwargs = {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.3))}
    run = train_briefly(tmp_path, algo, env_id, **OFF_POLICY, **NETWORK, **noise_settings)
    env = gym.make(env_id, max_episode_steps=20)
    kwargs |= OFF_POLICY | {"policy_kwargs": {"net_arch": [8]}, "seed": run.config.seed}
    assert_same_weights(run, algorithm_class("MlpPolicy", env, **kwargs).learn(128))


@pytest.mark.parametrize("algo", GENERIC_ALGORITHMS)
def test_run_logs_episodes_and_matches_its_zip_file(tmp_path, algo):
    env_id = CARTPOLE if algo.endswith("dqn") else PENDULUM
    settings = {"a2c": {}, "ars": {"n_delta": 2, "zero_policy": False}}.get(algo, OFF_POLICY)
    run = train_briefly(tmp_path, algo, env_id, normalize=True, **settings, **NETWORK)
    episodes = run.read_episodes()
    np.testing.assert_array_equal(episodes["step"], episodes["length"].cumsum())
    assert 0 <= run.summary.timesteps - episodes["step"][-1] < 20
    assert len(read_scalars(run.path)["episode/raw_return"]) == len(episodes["step"])
    rows = evaluate([run.path, run.path / "model.zip"], trust=True)
    expected = run.summary.eval.raw_return
    assert [row["raw_return"] for row in rows] == pytest.approx([expected] * 2, rel=1e-4)
    assert len(conclude([run.path]).tables) == 1


def test_off_policy_run_resumes_with_its_replay_buffer(tmp_path):
    settings = OFF_POLICY | NETWORK | {"learning_starts": 980, "buffer_size": 2000}
    run = create_run(tmp_path, "sac", n_timesteps=1040, **settings)
    train_until(run, checkpoint_step=1000, crash_step=1040)
    state, recorder_state = run.read_checkpoint()
    trainer = create_trainer(run.config)
    trainer.restore_state(state, np.array(recorder_state["observations"]))
    model = trainer.algorithm
    assert model.replay_buffer.size() == 1000
    assert model.replay_buffer.rewards[:1000].max() < 0
    assert model.log_ent_coef.item() != 0
    assert model.actor.optimizer.state_dict()["state"][0]["step"] == 5

    assert train_run(run.path) is None
    assert run.summary.episodes == 1040 // 20
    assert "is not exact" in run.read_notes()[0]


def test_policy_kwargs_reach_sb3_and_policy_loads_only_with_trust(tmp_path):
    classes = {
        "activation_fn": torch.nn.ELU,
        "optimizer_class": torch.optim.SGD,
        "features_extractor_class": DoublingExtractor,
    }
    names = {"activation_fn": "nn.ELU", "optimizer_class": "torch.optim.SGD"}
    extractor_kwargs = {"features_extractor_kwargs": {"width": 5}}
    policy_kwargs = classes | names | extractor_kwargs
    run = train_briefly(tmp_path, "ppo", normalize=False, policy_kwargs=policy_kwargs, **ON_POLICY)
    model = PPO.load(run.path / "model.zip", device="cpu")
    assert model.policy.activation_fn is torch.nn.ELU
    assert isinstance(model.policy.optimizer, torch.optim.SGD)
    with pytest.raises(InputError, match=r"would run .*DoublingExtractor"):
        load_policy(run.path)
    observations = np.random.default_rng(0).uniform(-1, 1, (9, 3))
    actual, _ = load_policy(run.path, trust=True).predict(observations, deterministic=True)
    np.testing.assert_allclose(actual, model.predict(observations, deterministic=True)[0], 1e-5)


def test_inhouse_takes_policy_kwargs_that_it_implements_and_rejects_others():
    config = create_config(policy_kwargs={"net_arch": [3], "activation_fn": torch.nn.ReLU})
    assert config.variant == "default activation_fn:relu net_arch:[3]"
    with pytest.raises(InputError, match=r"inhouse does not implement policy_kwargs .*ELU"):
        create_config(policy_kwargs={"activation_fn": "torch.nn.ELU"})


def test_custom_subclass_is_ranked_with_its_base_class(tmp_path):
    options = {"hyperparams": TASK | ON_POLICY, "final_eval_episodes": 2, "log_folder": tmp_path}
    paths = train(["ppo", KL_PENALTY], jobs=1, **options)
    assert [path.name for path in paths] == ["ppo_seed0", "KlPenaltyPPO_seed0"]
    assert {row["algo"] for row in results(tmp_path)} == {"ppo", KL_PENALTY}
    base, custom = (Run(path) for path in paths)
    assert custom.config.settings.model_copy(update={"algo_class": None}) == base.config.settings
    assert "examples/ppo_kl_penalty.py" in custom.code_version.training
    assert len(conclude(paths).rankings[0].groups) == 2
    with pytest.raises(InputError, match=f"would run {KL_PENALTY}"):
        evaluate(custom.path)
    assert evaluate(custom.path, trust=True)[0]["raw_return"] == pytest.approx(
        custom.summary.eval.raw_return, abs=1e-6
    )


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("sac", {"buffer_sise": 5}, "did you mean 'buffer_size'"),
        ("sac", {"gamma": "high"}, "gamma should be of type float, got 'high'"),
        ("sac", {"tensorboard_log": "elsewhere"}, "unknown SAC setting 'tensorboard_log'"),
        ("dqn", {}, "only supports .*Discrete"),
        ("ppo", {"policy_kwargs": {"no_such_key": 1}}, "no_such_key"),
        ("ppo", {"algo_class": KL_PENALTY, "kl_coeff": 1}, "did you mean 'kl_coef'"),
        ("ppo", {"algo_class": "json.JSONEncoder"}, "should be a subclass of one of PPO"),
    ],
)
def test_check_model_rejects_invalid_arguments(algo, settings, message):
    config = create_config(algo, env=PENDULUM, **settings)
    with pytest.raises(InputError, match=message):
        check_model(algo, config.settings, Spaces(3, np.float32([-2]), np.float32([2])))


def test_train_rejects_invalid_argument_before_creating_directory(tmp_path):
    with pytest.raises(InputError, match="did you mean 'tau'"):
        train("sac", hyperparams={"tauu": 1}, log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize("key", ["use_sde", "tanh_mean", "rescale_actions"])
def test_setting_for_continuous_actions_is_rejected_by_name(key):
    with pytest.raises(InputError, match=f"{key}:true needs continuous actions"):
        create_config(env="Acrobot-v1", **{key: True})


def test_rl_zoo_entry_of_off_policy_algorithm_is_converted(tmp_path):
    entry = "policy: MlpPolicy, train_freq: [1, episode], policy_kwargs: 'dict(net_arch=[4])'"
    (path := tmp_path / "td3.yml").write_text(f"{PENDULUM}: {{{entry}, buffer_size: !!float 1e2}}")
    settings = Presets(PENDULUM, path).get_settings("default", "td3")
    model = create_trainer(
        create_config("td3", env=PENDULUM).model_copy(update={"settings": settings})
    ).algorithm
    assert (model.train_freq.unit.value, model.buffer_size) == ("episode", 100)
    assert model.policy.net_arch == [4]


@pytest.mark.parametrize("algo", [None, "inhouse"])
def test_plain_sb3_zip_is_trained_agent(tmp_path, algo):
    env = VecNormalize(make_vec_env(PENDULUM, 2))
    kwargs = {"n_steps": 32, "n_epochs": 1, "gamma": 0.9, "policy_kwargs": {"net_arch": [6]}}
    model = PPO("MlpPolicy", env, lambda remaining: 1e-3 * remaining, **kwargs).learn(64)
    model.save(tmp_path / "mine.zip")
    env.save(tmp_path / "mine_vecnormalize.pkl")
    options = {"env": PENDULUM, "trained_agent": tmp_path / "mine.zip"}
    with pytest.raises(InputError, match="--trust"):
        plan_training(algo, **options)

    hyperparams = TASK | {"learning_rate": 1e-30}
    plan = plan_training(
        algo, trust=True, hyperparams=hyperparams, final_eval_episodes=1, **options
    )
    (run,) = create_runs(tmp_path, plan.new_runs, plan.files)
    assert train_run(run.path) is None
    settings = run.config.preset_settings
    assert (run.config.algo, run.total_timesteps) == (algo or "ppo", 64 + 128)
    assert (settings.gamma, settings.n_envs, settings.normalize) == (0.9, 2, True)
    assert settings.learning_rate == (1e-3, True)
    parameters = run.read_arrays("final.npz")
    np.testing.assert_array_equal(
        parameters["action_net.weight"], model.policy.action_net.weight.data
    )
    assert parameters["obs_rms.count"] >= env.obs_rms.count + 127


def test_search_announces_runs_for_given_trial_seeds(tmp_path):
    plan = plan_training(optimize=True, n_trials=2, n_trial_seeds=2, log_folder=tmp_path)
    (search,) = plan.searches.values()
    assert search.max_runs == 2 * 2 + 2 * 4
