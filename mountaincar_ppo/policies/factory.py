"""Selection of the implementation that runs a stored model."""

from pkgutil import resolve_name
from typing import Any

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.numerics.arrays import Arrays
from mountaincar_ppo.policies.numpy_policy import NumpyPolicy

NUMPY_ALGORITHMS = ("ppo", "inhouse", "trpo")  # They share SB3's `ActorCriticPolicy`.
SB3_POLICY = "mountaincar_ppo.sb3.rebuilt_policy:Sb3Policy"  # imported on demand: it loads torch


def create_policy(model: Arrays, config: RunConfig, seed: int | None = None) -> Any:
    """Return the policy of a stored model. NumPy runs a plain MLP, and SB3 runs any other.

    :param model: The weights, normalization statistics and action bounds.
    :param config: The configuration of the run. Any class that it names is imported.
    :param seed: The seed for stochastic actions.
    :return: A `NumpyPolicy` or an `Sb3Policy`. Only the first has `predict_values`.
    """
    settings, action_low = config.settings, model["action_low"]
    has_multiple_discrete_actions = action_low.dtype.kind != "f" and action_low.ndim > 0
    is_customized = settings.algo_class or settings.policy_kwargs
    if config.algo in NUMPY_ALGORITHMS and not (is_customized or has_multiple_discrete_actions):
        return NumpyPolicy(model, settings, seed)
    return resolve_name(SB3_POLICY)(model, config, seed)
