"""The registry of supported algorithms."""

from collections.abc import Mapping
from typing import NamedTuple


class Algorithm(NamedTuple):
    """The properties of one `--algo` value.

    :param sb3_class: The SB3 class that trains it or, for the in-house PPO, loads its export.
    :param algorithm_keys: Its settings that are not common to all algorithms.
    :param sb3_defaults: The SB3 defaults that differ from PPO's. RL Zoo's entries rely on them.
    :param is_inhouse: Whether the in-house trainer implements it.
    :param recurrent: Whether its policy has an LSTM.
    :param has_section: Whether a preset may contain a section of settings under its name.
    :param is_generic: Whether its hyperparameters are not fields of `Settings`, and go to the
        constructor as they are. It then takes only the task from a preset's top level.
    :param extra_keys: Constructor arguments that go to SB3 as they are, although it is not generic.
    """

    sb3_class: str
    algorithm_keys: tuple[str, ...]
    sb3_defaults: Mapping[str, float] = {}
    is_inhouse: bool = False
    recurrent: bool = False
    has_section: bool = False
    is_generic: bool = False
    extra_keys: tuple[str, ...] = ()


_PPO_KEYS = ("n_epochs", "clip_range", "clip_range_vf", "ent_coef", "vf_coef", "max_grad_norm")
_MLP_PPO_KEYS = (*_PPO_KEYS, "bounds_loss_coef")
_SB3_KEYS = ("callback", "algo_class")
_BUFFER_KEYS = ("rollout_buffer_class", "rollout_buffer_kwargs")
_TRPO_KEYS = ("line_search_shrinking_factor", "line_search_max_iter", "sub_sampling_factor")
# RL Zoo's names. MaskablePPO and HER are left out, because they need more from the environment.
_GENERIC_CLASSES = {
    "a2c": "stable_baselines3:A2C",
    "ddpg": "stable_baselines3:DDPG",
    "dqn": "stable_baselines3:DQN",
    "sac": "stable_baselines3:SAC",
    "td3": "stable_baselines3:TD3",
    "ars": "sb3_contrib:ARS",
    "crossq": "sb3_contrib:CrossQ",
    "qrdqn": "sb3_contrib:QRDQN",
    "tqc": "sb3_contrib:TQC",
}

ALGORITHMS = {
    "ppo": Algorithm(
        "stable_baselines3:PPO", (*_MLP_PPO_KEYS, *_SB3_KEYS), extra_keys=_BUFFER_KEYS
    ),
    "inhouse": Algorithm("stable_baselines3:PPO", _MLP_PPO_KEYS, is_inhouse=True),
    "trpo": Algorithm(
        "sb3_contrib:TRPO",
        ("cg_max_steps", "cg_damping", "n_critic_updates", *_SB3_KEYS),
        {"learning_rate": 1e-3, "batch_size": 128, "target_kl": 0.01},
        has_section=True,
        extra_keys=(*_TRPO_KEYS, *_BUFFER_KEYS),
    ),
    "ppo_lstm": Algorithm(
        "sb3_contrib:RecurrentPPO",
        (*_PPO_KEYS, "lstm_hidden_size", *_SB3_KEYS),
        {"n_steps": 128, "batch_size": 128},
        recurrent=True,
        has_section=True,
    ),
    **{
        name: Algorithm(sb3_class, _SB3_KEYS, has_section=True, is_generic=True)
        for name, sb3_class in _GENERIC_CLASSES.items()
    },
}

# Two implementations of one algorithm, which are tested against each other.
SB3_PPO, INHOUSE_PPO = PPO_ALGORITHMS = ("ppo", "inhouse")


def is_class_key(key: str) -> bool:
    """Return whether SB3 takes a class for this argument, which settings give as an import path."""
    return key == "activation_fn" or key.endswith("_class")
