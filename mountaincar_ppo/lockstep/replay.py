"""Runs the in-house PPO's own `learn` on SB3's recorded random numbers, and compares each stage.

After each comparison, SB3's result replaces the in-house one. Otherwise rounding errors would
accumulate between two correct implementations, and one bug would fail every later stage.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.inhouse import update
from mountaincar_ppo.inhouse.actor_critic import ActorCritic, get_named_parameters
from mountaincar_ppo.inhouse.adam import Adam
from mountaincar_ppo.inhouse.losses import Batch
from mountaincar_ppo.inhouse.rollout import EpisodeCallback, Rollout
from mountaincar_ppo.inhouse.trainer import InhouseTrainer
from mountaincar_ppo.lockstep.comparison import LockstepResult, compute_scale
from mountaincar_ppo.lockstep.sb3_recorder import OptimizerStep, UpdateTrace
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.numerics.jit import get_python_function, jit_cached
from mountaincar_ppo.policies.conventions import VARIANCE_EPSILON
from mountaincar_ppo.runs.protocols import TrainingCallback

STAGE_BY_LOSS_TAG = {
    "train/policy_gradient_loss": "policy loss",
    "train/value_loss": "value loss",
    "train/entropy_loss": "entropy loss",
}


class CallCountMismatchError(Exception):
    """The in-house PPO ran a stage a different number of times than SB3 PPO."""


class RecordedRng:
    """A substitute for `np.random.Generator` that returns the samples of one SB3 update."""

    def __init__(self, trace: UpdateTrace, noise_period: int) -> None:
        self._noise = np.array(trace.standard_noise[::noise_period], np.float32)
        self._permutations = trace.permutations

    def standard_normal(self, shape: tuple[int, ...], _dtype: object) -> Array:
        """Return the recorded exploration noise."""
        return self._noise.reshape(shape)

    def gumbel(self, size: tuple[int, ...]) -> Array:
        """Return the noise that reproduces the recorded discrete actions."""
        return self._noise.reshape(size)

    def permuted(self, permutations: Array, axis: int, out: Array) -> Array:
        """Write the recorded permutations to `out`. There are fewer if SB3 stopped early."""
        out[: len(self._permutations)] = self._permutations
        return out


class InhouseReplayer(TrainingCallback):
    """Wraps each stage of an in-house trainer in a comparison with SB3's recorded result.

    :param trainer: An untrained in-house trainer, which is patched and given SB3's weights.
    :param traces: SB3's updates, in order.
    :param result: Accumulates the differences.
    """

    def __init__(
        self, trainer: InhouseTrainer, traces: Sequence[UpdateTrace], result: LockstepResult
    ) -> None:
        self.trainer = trainer
        self.ppo = trainer.ppo
        self.result = result
        self._traces = iter(traces)
        self._optimizer_step: OptimizerStep | None = None
        self.ppo.policy.parameters[:] = self._flatten_tensors(traces[0].initial_weights)
        _patch_method(self.ppo, "collect_rollouts", self._check_rollout)
        _patch_method(self.ppo, "compute_returns_and_advantage", self._check_batch)
        vars(self.ppo)["run_epochs"] = create_interpreted_update(
            compute_gradient=self._check_gradient, apply_adam_step=self._check_adam_step
        )
        for env_index, env in enumerate(trainer.envs):
            _patch_method(env.env, "step", partial(self._replay_env_step, env_index))

    def replay_training(self) -> None:
        """Run the trainer. Any exception is recorded as a failure of the training loop."""
        try:
            self.trainer.learn(self)
            _require_exhausted(self._traces, "updates")
        except Exception as error:
            detail = f"{type(error).__name__}: {error}"
            self.result.check_condition("training loop", False, detail)

    def on_episode_end(self, step: int, totals: Mapping[str, Any]) -> None:
        """Record a finished episode, which is compared at the end of the update."""
        self._episodes.append((step, Episode.from_totals(totals)))

    def on_update_end(self, step: int, metrics: dict[str, float]) -> None:
        """Compare the timestep, episodes, metrics and model after one update."""
        trace, result = self._trace, self.result
        _require_exhausted(self._minibatches, "minibatches")
        detail = f"num_timesteps is {step}, expected {trace.num_timesteps}"
        result.check_condition("training loop", step == trace.num_timesteps, detail)
        result.check_condition("episodes", self._episodes == trace.episodes)
        for tag, expected in trace.metrics.items():
            if tag != "train/explained_variance" or np.isfinite(expected):
                stage = STAGE_BY_LOSS_TAG.get(tag, "logged metrics")
                result.compare_arrays(stage, metrics[tag], expected, compute_scale(expected))
        self._compare_models(self.trainer.get_parameters(), trace.model)
        result.count_update(trace)

    def _check_rollout(
        self,
        collect_rollouts: Callable[[EpisodeCallback], Rollout],
        on_episode_end: EpisodeCallback,
    ) -> Rollout:
        """Collect a rollout with SB3's noise, compare it, and overwrite it with SB3's."""
        trace = self._trace = _get_next(self._traces, "rollouts")
        self._minibatches = trace.iter_minibatches()
        self._episodes: list[tuple[int, Episode]] = []
        self._env_actions: list[list[Array]] = [[] for _ in self.trainer.envs]
        vars(self.ppo)["rng"] = RecordedRng(trace, self.ppo.settings.noise_period)

        rollout = collect_rollouts(on_episode_end)
        env_actions = np.stack(self._env_actions, axis=1)
        self.result.compare_arrays("actions", env_actions, trace.env_actions)
        for stage, actual, expected in (
            ("observations", rollout.observations[:-1], trace.buffer["observations"]),
            ("actions", rollout.actions, trace.actions),
            ("rewards", rollout.rewards, trace.rewards),
        ):
            self.result.compare_arrays(stage, actual, expected)
            actual[:] = expected
        return rollout

    def _replay_env_step(self, env_index: int, step: Callable[[Array], Any], action: Array) -> Any:
        """Record the in-house `action`, and step the environment with SB3's instead."""
        actions = self._env_actions[env_index]
        actions.append(action.copy())
        return step(self._trace.env_actions[len(actions) - 1][env_index].copy())

    def _check_batch(self, compute_batch: Callable[[Rollout], Batch], rollout: Rollout) -> Batch:
        """Compare the training data with SB3's rollout buffer, and return the latter."""
        batch = compute_batch(rollout)
        expected = self._trace.buffer
        compare = self.result.compare_arrays
        compare("stored actions", batch.actions, expected["actions"])
        compare("values", batch.values, expected["values"], compute_scale(expected["values"]))
        compare("log-probabilities", batch.log_probs, expected["log_probs"])
        compare("advantages", batch.advantages, expected["advantages"])
        compare("returns", batch.returns, expected["returns"])
        return Batch._make(
            expected[name].astype(np.float32).reshape(column.shape)
            for name, column in batch._asdict().items()
        )

    def _check_gradient(
        self, policy: ActorCritic, batch: Batch, minibatch: Array, *args: Any
    ) -> None:
        """Compute the gradient with SB3's perturbations temporarily applied, and compare it."""
        indices, perturbations, self._optimizer_step = _get_next(self._minibatches, "minibatches")
        if len(indices) != len(minibatch):
            raise CallCountMismatchError(
                f"the minibatch size is {len(minibatch)}, expected {len(indices)}"
            )
        columns = {name: getattr(batch, name) for name in perturbations._fields}
        original_rows = {name: column[indices] for name, column in columns.items()}
        for column, perturbation in zip(columns.values(), perturbations, strict=True):
            column[indices] += perturbation
        _make_python_callable(update.compute_gradient)(policy, batch, minibatch, *args)
        for name, column in columns.items():
            column[indices] = original_rows[name]
        if self._optimizer_step:
            self._compare_gradient("gradient", policy.gradient, self._optimizer_step.gradient)

    def _check_adam_step(
        self, adam: Adam, parameters: Array, gradient: Array, learning_rate: float
    ) -> None:
        """Compare the clipped gradient, step with SB3's, and compare the resulting weights."""
        step = self._optimizer_step
        if not step:
            raise CallCountMismatchError("an optimizer step after SB3 PPO stopped at target_kl")
        self._compare_gradient("clipped gradient", gradient, step.clipped_gradient)
        sb3_gradient = self._flatten_tensors(step.clipped_gradient)
        apply_adam_step = _make_python_callable(vars(update)["apply_adam_step"])
        apply_adam_step(adam, parameters, sb3_gradient, learning_rate)
        expected = self._flatten_tensors(step.updated_weights)
        self.result.compare_arrays("optimizer step", parameters, expected)
        parameters[:] = expected

    def _compare_gradient(self, stage: str, actual: Array, sb3_gradient: Arrays) -> None:
        expected = self._flatten_tensors(sb3_gradient)
        scale = compute_scale(expected, min_scale=1e-12)
        self.result.compare_arrays(stage, actual, expected, scale)

    def _compare_models(self, actual: Arrays, expected: Arrays) -> None:
        """Compare the models to be saved. Running statistics are scaled by their own spread."""
        actual_shapes = {name: np.shape(array) for name, array in actual.items()}
        expected_shapes = {name: np.shape(array) for name, array in expected.items()}
        if actual_shapes != expected_shapes:
            mismatches = sorted(dict(actual_shapes.items() ^ expected_shapes.items()))
            detail = f"missing arrays or different shapes: {', '.join(mismatches)}"
            self.result.check_condition("saved model", False, detail)
            return
        scales: Arrays = {}
        for prefix in ("obs_rms", "ret_rms"):
            variance = expected[f"{prefix}.var"] + VARIANCE_EPSILON
            scales |= {f"{prefix}.mean": np.sqrt(variance), f"{prefix}.var": variance}
        for name, array in expected.items():
            self.result.compare_arrays("saved model", actual[name], array, scales.get(name, 1.0))

    def _flatten_tensors(self, tensors: Arrays) -> Array:
        """Pack SB3's named tensors into the layout of the in-house parameter vector."""
        vector = np.empty_like(self.ppo.policy.parameters)
        for name, view in get_named_parameters(self.ppo.policy, vector, self.ppo.settings).items():
            view[...] = tensors[name]
        return vector


def create_interpreted_update(**replacements: Callable[..., None]) -> Callable[..., int]:
    """Create an uncompiled `update.run_epochs` whose callees can be replaced.

    :param replacements: Functions to call instead of the compiled callees of the same names.
    :return: Function with the code of `run_epochs`. Its other callees remain compiled.
    """
    callees = {
        name: _make_python_callable(getattr(update, name))
        for name in ("compute_gradient", "clip_grad_norm", "apply_adam_step")
    }
    namespace = vars(update) | callees | replacements
    return FunctionType(get_python_function(update.run_epochs).__code__, namespace)


@cache
def _make_python_callable(function: Callable[..., None]) -> Callable[..., None]:
    """Recompile a `jit_internal` function for calls from Python. Leave a Python function as is."""
    return jit_cached(function) if get_python_function(function) is not function else function


def _patch_method(instance: object, method_name: str, wrapper: Callable[..., Any]) -> None:
    """Redirect a method of `instance` to `wrapper`, whose first argument is the original method."""
    setattr(instance, method_name, partial(wrapper, getattr(instance, method_name)))


def _get_next[Item](recorded: Iterator[Item], item_name: str) -> Item:
    for item in recorded:
        return item
    raise CallCountMismatchError(f"more {item_name} than SB3 PPO")


def _require_exhausted(recorded: Iterator[Any], item_name: str) -> None:
    for _ in recorded:
        raise CallCountMismatchError(f"fewer {item_name} than SB3 PPO")
