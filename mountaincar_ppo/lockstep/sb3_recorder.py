"""Records every intermediate result of an SB3 PPO training run, for the in-house PPO to replay.

PPO's gradient is discontinuous at ReLU's zero, the ratio clip, the value clip and the KL threshold.
Near such a boundary, rounding error decides the branch. Samples there are therefore perturbed, and
the perturbations are recorded so that both implementations train on the same data.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import CategoricalDistribution

from mountaincar_ppo.envs.policy_evaluation import Episode
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.runs.protocols import TrainingCallback
from mountaincar_ppo.sb3.trainer import SB3Trainer

BUFFER_FIELDS = ("observations", "actions", "values", "log_probs", "advantages", "returns")
CLIP_MARGIN = 1e-4
LOGIT_MARGIN = 1e-3
RELU_MARGIN = 1e-5
PERTURBATION_SIZE = 1e-3
MAX_PERTURBATION_ATTEMPTS = 19


class Perturbations(NamedTuple):
    """Offsets for the `Batch` fields of the same names, as tensors or arrays."""

    observations: Any
    log_probs: Any
    values: Any


class OptimizerStep(NamedTuple):
    """The tensors of one optimizer step, by parameter name."""

    gradient: Arrays
    clipped_gradient: Arrays
    updated_weights: Arrays


@dataclass
class UpdateTrace:
    """One rollout and update. Optimizer steps are spooled to disk: there may be over 10,000."""

    initial_weights: Arrays
    spool_file: IO[bytes]  # shared by all traces, which must be read in order
    standard_noise: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    env_actions: list[Array] = field(default_factory=list)
    rewards: list[Array] = field(default_factory=list)
    buffer: Arrays = field(default_factory=dict)
    permutations: list[Array] = field(default_factory=list)  # one for each epoch
    minibatch_indices: list[Array] = field(default_factory=list)
    has_optimizer_step: list[bool] = field(default_factory=list)  # False after early stopping
    n_perturbed_samples: int = 0
    # What the trainer reports to its callback, and the model that it would save.
    episodes: list[tuple[int, Episode]] = field(default_factory=list)
    num_timesteps: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    model: Arrays = field(default_factory=dict)

    def add_minibatch(self, indices: Array, perturbations: Perturbations) -> None:
        """Record the row indices and the perturbations of the next minibatch."""
        self.minibatch_indices.append(indices)
        self.has_optimizer_step.append(False)
        self.n_perturbed_samples += int(np.column_stack(perturbations).any(axis=1).sum())
        self._write_arrays(perturbations)

    def add_optimizer_step(self, step: OptimizerStep) -> None:
        """Record the optimizer step of the latest minibatch."""
        self.has_optimizer_step[-1] = True
        for tensors in step:
            self._write_arrays(tensors[name] for name in self.initial_weights)

    def iter_minibatches(self) -> Iterator[tuple[Array, Perturbations, OptimizerStep | None]]:
        """Yield the row indices, perturbations and optimizer step, if any, of each minibatch."""
        observation_dim = self.buffer["observations"].shape[-1]
        for indices, has_step in zip(self.minibatch_indices, self.has_optimizer_step, strict=True):
            perturbations = Perturbations(
                observations=self._read_array((len(indices), observation_dim)),
                log_probs=self._read_array(indices.shape),
                values=self._read_array(indices.shape),
            )
            step = None
            if has_step:
                step = OptimizerStep._make(self._read_tensors() for _ in OptimizerStep._fields)
            yield indices, perturbations, step

    def _read_tensors(self) -> Arrays:
        return {name: self._read_array(array.shape) for name, array in self.initial_weights.items()}

    def _write_arrays(self, arrays: Iterable[Array]) -> None:
        self.spool_file.writelines(array.astype(np.float32).tobytes() for array in arrays)

    def _read_array(self, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self.spool_file.read(4 * math.prod(shape)), np.float32).reshape(shape)


class Sb3Recorder(BaseCallback, TrainingCallback):
    """Records a trainer's internals as an SB3 callback, and its output as a callback.

    :param trainer: An untrained SB3 PPO trainer, on which hooks are installed.
    :param spool_file: Empty binary file for the optimizer steps.
    """

    def __init__(self, trainer: SB3Trainer, spool_file: IO[bytes]) -> None:
        super().__init__()
        model: Any = trainer.algorithm
        self._trainer = trainer
        self._policy = model.policy
        self._buffer = model.rollout_buffer
        self._parameters = dict(model.policy.named_parameters())
        self._gradient: Arrays = {}
        self._permutation: Any = None
        self._traces: list[UpdateTrace] = []
        self._trace = UpdateTrace(self._copy_weights(), spool_file)
        for name, parameter in self._parameters.items():
            parameter.register_hook(
                lambda grad, name=name: self._gradient.update({name: grad.numpy().copy()})
            )
        model.policy.optimizer.register_step_post_hook(self._on_optimizer_step)
        self._get_original_samples = self._buffer._get_samples
        self._buffer._get_samples = self._get_perturbed_samples

    def record_training(self) -> list[UpdateTrace]:
        """Run the trainer to completion, and return one trace for each update."""
        self._trainer.callbacks.append(self)
        self._trainer.learn(self)
        self._trace.spool_file.seek(0)
        return self._traces

    def on_episode_end(self, step: int, totals: Mapping[str, Any]) -> None:
        """Record a finished episode."""
        self._trace.episodes.append((step, Episode.from_totals(totals)))

    def on_update_end(self, step: int, metrics: dict[str, float]) -> None:
        """Complete the trace of this update, and start the next one."""
        trace = self._trace
        trace.num_timesteps = step
        trace.metrics = metrics
        trace.model = deepcopy(self._trainer.get_parameters())
        self._traces.append(trace)
        self._trace = UpdateTrace(self._copy_weights(), trace.spool_file)

    def _on_step(self) -> bool:
        trace = self._trace
        trace.standard_noise.append(self._get_standard_noise())
        trace.actions.append(self.locals["actions"].reshape(self._buffer.n_envs, -1).copy())
        if self._policy.squash_output:  # The in-house PPO's wrapper rescales these afterwards.
            trace.env_actions.append(self.locals["actions"].clip(-1, 1))
        else:
            trace.env_actions.append(self.locals["clipped_actions"].copy())
        trace.rewards.append(self.locals["rewards"].copy())  # before SB3 adds the bootstrap value
        return True

    def _on_rollout_end(self) -> None:
        self._trace.buffer = {name: getattr(self._buffer, name).copy() for name in BUFFER_FIELDS}

    def _on_optimizer_step(self, *_: object) -> None:
        clipped = {name: parameter.grad.numpy() for name, parameter in self._parameters.items()}
        self._trace.add_optimizer_step(OptimizerStep(self._gradient, clipped, self._copy_weights()))

    def _get_standard_noise(self) -> Array:
        """Recover this step's N(0, 1) samples, of shape (n_envs, n_features, action_dim).

        SB3 does not expose the noise of discrete actions. Its substitute makes the argmax select
        SB3's action by `LOGIT_MARGIN`, so a larger error in the logits selects another action.
        """
        action_dist = self._policy.action_dist
        if isinstance(action_dist, CategoricalDistribution):
            logits = action_dist.distribution.logits.numpy()
            is_selected = np.arange(logits.shape[1]) == self.locals["actions"][:, None]
            return np.asarray(LOGIT_MARGIN * is_selected - logits)[:, None]
        std = self._policy.log_std.detach().exp().numpy()
        if not self._policy.use_sde:
            noise = (self.locals["actions"] - action_dist.distribution.mean.numpy())[:, None]
        elif self._buffer.n_envs == 1:
            noise = action_dist.exploration_mat.detach().numpy()[None]
        else:
            noise = action_dist.exploration_matrices.detach().numpy()
        return np.asarray(noise / std)

    def _get_perturbed_samples(self, indices: Array) -> Any:
        """Replace `RolloutBuffer._get_samples`: perturb the minibatch, and record it."""
        if indices.base is not self._permutation:  # `indices` is a slice of the epoch's permutation
            self._permutation = indices.base
            self._trace.permutations.append(self._to_inhouse_indices(self._permutation))
        samples = self._get_original_samples(indices)
        samples, perturbations = perturb_boundary_samples(self.model, samples)
        self._trace.add_minibatch(self._to_inhouse_indices(indices), perturbations)
        return samples

    def _to_inhouse_indices(self, sb3_indices: Array) -> Array:
        """Convert SB3's environment-major row indices to the in-house PPO's step-major ones."""
        env_index, step_index = np.divmod(sb3_indices, self._buffer.buffer_size)
        return np.asarray(step_index * self._buffer.n_envs + env_index)

    def _copy_weights(self) -> Arrays:
        return {name: tensor.detach().numpy().copy() for name, tensor in self._parameters.items()}


@torch.no_grad()
def perturb_boundary_samples(model: Any, samples: Any) -> tuple[Any, Perturbations]:
    """Move the samples of a minibatch away from the discontinuities of PPO's gradient.

    :param model: SB3's `PPO` instance.
    :param samples: The minibatch, as `RolloutBufferSamples`.
    :return: The perturbed minibatch, and the perturbations as NumPy arrays.
    """
    perturbations = Perturbations(
        observations=torch.zeros_like(samples.observations),
        log_probs=torch.zeros_like(samples.old_log_prob),
        values=torch.zeros_like(samples.old_values),
    )
    actions = samples.actions
    if isinstance(model.policy.action_dist, CategoricalDistribution):
        actions = actions.long().flatten()
    generator = torch.Generator().manual_seed(0)  # SB3's global generator must not advance.
    for attempt in range(1, MAX_PERTURBATION_ATTEMPTS + 1):
        perturbed = _apply_perturbations(samples, perturbations)
        step_size = attempt * PERTURBATION_SIZE
        is_near_relu = _is_near_relu_boundary(model.policy, perturbed.observations)
        if is_near_relu.any():
            directions = torch.randn(perturbed.observations.shape, generator=generator)
            perturbations.observations.add_(step_size * is_near_relu[:, None] * directions)
            continue
        values, log_probs, _ = model.policy.evaluate_actions(perturbed.observations, actions)
        value_scale = perturbed.old_values.abs().clamp(min=1)
        value_changes = values.flatten() - perturbed.old_values
        is_near_ratio = _is_near_ratio_boundary(model, log_probs - perturbed.old_log_prob)
        is_near_value = _is_near_value_boundary(model, value_changes, value_scale)
        if not (is_near_ratio.any() or is_near_value.any()):
            break
        perturbations.log_probs.add_(step_size * is_near_ratio)
        perturbations.values.add_(PERTURBATION_SIZE * value_scale * is_near_value)
    arrays = Perturbations._make(tensor.numpy() for tensor in perturbations)
    return _apply_perturbations(samples, perturbations), arrays


def _apply_perturbations(samples: Any, perturbations: Perturbations) -> Any:
    return samples._replace(
        observations=samples.observations + perturbations.observations,
        old_log_prob=samples.old_log_prob + perturbations.log_probs,
        old_values=samples.old_values + perturbations.values,
    )


def _is_near_ratio_boundary(model: Any, log_ratios: torch.Tensor) -> torch.Tensor:
    """Flag the samples near the ratio clip, or all if their KL is near the stopping threshold."""
    clip_range = model.clip_range(model._current_progress_remaining)
    distances = (log_ratios.exp() - 1).abs()
    is_near: torch.Tensor = (distances - clip_range).abs() < CLIP_MARGIN
    if model.target_kl:
        kl = (log_ratios.exp() - 1 - log_ratios).mean()
        is_near |= abs(kl - 1.5 * model.target_kl) < 10 * CLIP_MARGIN * model.target_kl + 1e-7
    return is_near


def _is_near_value_boundary(model: Any, changes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Flag the samples whose value has changed by almost exactly `clip_range_vf`."""
    if not model.clip_range_vf:
        return torch.zeros(len(changes), dtype=torch.bool)
    clip_range_vf = model.clip_range_vf(model._current_progress_remaining)
    is_near: torch.Tensor = (changes.abs() - clip_range_vf).abs() < CLIP_MARGIN * scale
    return is_near


def _is_near_relu_boundary(policy: Any, observations: torch.Tensor) -> torch.Tensor:
    """Flag the samples for which the input of any ReLU is almost zero."""
    is_near = torch.zeros(len(observations), dtype=torch.bool)
    for network in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        x = observations.float()
        for layer in network:
            if isinstance(layer, torch.nn.ReLU):
                margin = RELU_MARGIN * x.abs().amax(dim=1, keepdim=True).clamp(min=1)
                # An exact zero is the same in both implementations.
                is_near |= ((x.abs() < margin) & (x != 0)).any(dim=1)
            x = layer(x)
    return is_near
