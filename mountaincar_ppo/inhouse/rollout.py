"""Rollout collection: the only module of the in-house PPO that steps the environments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
from numpy import float32

from mountaincar_ppo.config.settings import Settings
from mountaincar_ppo.envs.spaces import get_spaces
from mountaincar_ppo.envs.subproc_env import AsyncStepDispatcher
from mountaincar_ppo.inhouse import categorical, normalization
from mountaincar_ppo.inhouse.actor_critic import ActorCritic
from mountaincar_ppo.inhouse.network import Network, forward
from mountaincar_ppo.numerics.arrays import Array, require_finite
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal
from wrappers import TOTALS, EpisodeReplay

EpisodeCallback = Callable[[int, Mapping[str, Any]], None]


class Rollout(NamedTuple):
    """Transitions of shape (n_steps, n_envs, ...), normalized if the settings enable it."""

    observations: Array  # n_steps + 1 entries: includes the observations after the last step
    actions: Array  # unclipped, unlike those sent to the environment; or the index of the action
    rewards: Array
    dones: Array  # terminated or truncated
    truncated: Array  # truncated and not terminated
    terminal_observations: Array  # one row for each true entry of `truncated`, in order


class RolloutBuffers(NamedTuple):
    """The arrays shared by the environment loop and the compiled `generate_actions`.

    In the per-step arrays, step t of environment i is row  t × n_envs + i.
    """

    raw_observations: Array  # the latest of each environment, unnormalized
    observations: Array
    actions: Array
    discrete_actions: Array  # `actions` as integers, if `is_discrete`
    row_indices: Array  # arange(n_steps × n_envs), which compiled code cannot allocate
    action_bounds: Array
    obs_rms: Array
    normalize_obs: bool
    is_discrete: bool
    use_sde: bool


class RolloutCollector:
    """Runs the policy in the environments, and maintains the normalization statistics.

    :param envs: The training environments, which are reset here.
    :param policy: Policy that selects the actions.
    :param settings: Rollout length and normalization settings.
    :param seed: Environment i is seeded with `seed + i`.
    """

    def __init__(
        self, envs: Sequence[EpisodeReplay], policy: ActorCritic, settings: Settings, seed: int
    ) -> None:
        self.envs = envs
        self.step_dispatcher = AsyncStepDispatcher(envs)
        self.policy = policy
        self.settings = settings
        spaces = get_spaces(envs[0])
        self.action_bounds = np.array([spaces.action_low, spaces.action_high], float32).reshape(
            2, -1
        )
        self.num_timesteps = 0
        self.obs_rms = normalization.create_statistics(spaces.n_observations)
        self.ret_rms = normalization.create_statistics(1)
        self.returns = np.zeros((len(envs), 1))
        observations = [env.reset(seed=seed + index)[0] for index, env in enumerate(envs)]
        self.raw_observations = np.array(observations, np.float64)
        if settings.normalize_obs:
            normalization.update_statistics(self.obs_rms, self.raw_observations)
        # Every rollout reuses the same arrays: creating them costs as much as ten steps.
        self._buffers = self._allocate_buffers()
        self._rollout = self._allocate_rollout()

    def collect_rollout(self, noise: Array, on_episode_end: EpisodeCallback) -> Rollout:
        """Run `n_steps` steps in each environment.

        :param noise: Shape (n_noise_samples, n_envs, n_features, n_outputs). It is
            exp(log_std) × ε for continuous actions, and standard Gumbel noise for discrete ones.
        :param on_episode_end: Called with the timestep and the totals of each finished episode.
        :return: The collected transitions, valid until the next call.
        :raises FloatingPointError: If an observation or a reward is NaN or infinite.
        """
        rollout = self._rollout
        terminal_observations = self._step_envs(noise, on_episode_end)
        self.num_timesteps += self.settings.rollout_size
        if terminal_observations:
            rollout = rollout._replace(terminal_observations=np.array(terminal_observations))
            require_finite(rollout.terminal_observations, "the environment's observations")
        require_finite(rollout.observations, "the environment's observations")
        require_finite(rollout.rewards, "the environment's rewards")
        if self.settings.normalize:
            self._normalize_rewards(rollout)
        return rollout

    def _step_envs(self, noise: Array, on_episode_end: EpisodeCallback) -> list[Array]:
        """Step the environments in round-robin order, and fill `_rollout` with the transitions.

        :return: The terminal observation of each truncated episode.
        """
        buffers, rollout, n_envs = self._buffers, self._rollout, len(self.envs)
        rollout.dones.fill(False)
        rollout.truncated.fill(False)
        # Not reused, because an environment may keep a reference to its action.
        clipped_actions = np.empty(buffers.actions.shape, float32)
        env_actions = buffers.discrete_actions if buffers.is_discrete else clipped_actions
        rewards: list[SupportsFloat] = []
        terminal_observations: list[Array] = []
        pending_observations: list[Array] = []  # this step's terminal observations, unnormalized
        episode_start_rows = list(range(n_envs))

        # Attribute lookups are hoisted out of the loop. For speed, `step` also bypasses the
        # `EpisodeReplay` wrapper, which receives all the actions at the end.
        env_steppers = [
            (env.env.step, self.raw_observations[env_index], env_index == n_envs - 1)
            for env_index, env in enumerate(self.envs)
        ]

        action_generator = generate_actions(
            self.policy.actor, buffers, noise, self.settings.noise_period, clipped_actions
        )
        if self.step_dispatcher.has_remote_envs:
            actions_by_step = self._unflatten_rows(env_actions)
            action_generator = self._dispatch_async_steps(action_generator, actions_by_step)
        next(action_generator)
        for action, (step, observation, is_last_env) in zip(env_actions, cycle(env_steppers)):
            observation[...], reward, terminated, truncated, info = step(action)
            rewards.append(reward)
            if terminated or truncated:
                row_index = len(rewards) - 1
                t, env_index = divmod(row_index, n_envs)
                on_episode_end(self.num_timesteps + row_index + 1, info[TOTALS])
                rollout.dones[t, env_index] = True
                if not terminated:
                    rollout.truncated[t, env_index] = True
                    pending_observations.append(observation.copy())
                observation[...], _ = self.envs[env_index].reset()
                episode_start_rows[env_index] = row_index + n_envs
            if is_last_env:
                next(action_generator)
                if pending_observations:  # As in SB3, normalize them after updating `obs_rms`.
                    normalized = self._normalize_observations(np.array(pending_observations))
                    terminal_observations.extend(normalized)
                    pending_observations.clear()

        rollout.rewards.ravel()[:] = rewards
        for env, start_row in zip(self.envs, episode_start_rows, strict=True):
            env.extend_episode_so_far(env_actions[start_row::n_envs])
        return terminal_observations

    def _dispatch_async_steps(self, generator: Iterator[int], actions: Array) -> Iterator[int]:
        """Send each step's actions to the subprocess environments as soon as they are sampled."""
        for t in generator:
            if t < len(actions):
                self.step_dispatcher.step_async(actions[t])
            yield t

    def _unflatten_rows(self, array: Array) -> Array:
        """Return a view of shape (n_steps, n_envs, ...) of a (n_steps × n_envs, ...) array."""
        return array.reshape(-1, len(self.envs), *array.shape[1:])

    def _normalize_rewards(self, rollout: Rollout) -> None:
        rewards = rollout.rewards
        if not self.settings.normalize_reward:  # SB3 updates `ret_rms` even then.
            rewards = rewards.copy()
        normalization.normalize_rewards(
            self.ret_rms, self.returns, rewards, rollout.dones, self.settings.gamma
        )

    def _normalize_observations(self, raw_observations: Array) -> Array:
        observations = raw_observations.astype(float32)
        if self.settings.normalize_obs:
            normalization.normalize_observations(self.obs_rms, raw_observations, observations)
        return observations

    def _allocate_buffers(self) -> RolloutBuffers:
        n_rows = self.settings.rollout_size
        n_envs, observation_dim = self.raw_observations.shape
        action_dim = self.action_bounds.shape[1]
        return RolloutBuffers(
            raw_observations=self.raw_observations,
            observations=np.empty((n_rows + n_envs, observation_dim), float32),
            actions=np.empty((n_rows, action_dim), float32),
            discrete_actions=np.empty(n_rows, np.int64),
            row_indices=np.arange(n_rows),
            action_bounds=self.action_bounds,
            obs_rms=self.obs_rms,
            normalize_obs=self.settings.normalize_obs,
            is_discrete=self.policy.is_discrete,
            use_sde=self.settings.use_sde,
        )

    def _allocate_rollout(self) -> Rollout:
        """Allocate a rollout whose observations and actions are views of `_buffers`."""
        n_envs, observation_dim = self.raw_observations.shape
        shape = (self.settings.n_steps, n_envs)
        return Rollout(
            observations=self._unflatten_rows(self._buffers.observations),
            actions=self._unflatten_rows(self._buffers.actions),
            rewards=np.empty(shape, float32),
            dones=np.empty(shape, bool),
            truncated=np.empty(shape, bool),
            terminal_observations=np.empty((0, observation_dim), float32),
        )


@jit_cached
def generate_actions(
    actor: Network, buffers: RolloutBuffers, noise: Array, noise_period: int, clipped_actions: Array
) -> Iterator[int]:
    """For each step, store the observations, sample the actions, and yield the step index.

    The caller steps the environments while the generator is suspended. A generator retains its
    arguments, so each step costs one compiled call with no argument conversion. It holds no
    references to them: the caller must keep them alive.
    """
    n_steps = len(buffers.actions) // len(buffers.raw_observations)
    for t in range(n_steps + 1):
        _store_observations(buffers, t)
        if t < n_steps:
            _sample_actions(actor, buffers, t, noise[t // noise_period], clipped_actions)
        yield t


@jit_internal
def _sample_actions(
    actor: Network, buffers: RolloutBuffers, t: int, noise: Array, clipped_actions: Array
) -> None:
    """Store the actions of step `t`, as `categorical` and `distributions` define them."""
    n_envs, n_features, action_dim = noise.shape
    indices = buffers.row_indices[t * n_envs : (t + 1) * n_envs]
    latent, outputs = forward(actor, buffers.observations, indices)
    for env_index in range(n_envs):
        row_index = indices[env_index]
        if buffers.is_discrete:
            action_index = categorical.sample_action(outputs, env_index, noise[env_index, 0])
            buffers.actions[row_index, 0] = action_index
            buffers.discrete_actions[row_index] = action_index
            continue
        for a in range(action_dim):  # action = mean + Σₕ fₕ sₕ εₕ
            action = outputs[a, env_index]
            for h in range(n_features):
                feature = latent[h, env_index] if buffers.use_sde else float32(1)
                action += feature * noise[env_index, h, a]
            low, high = buffers.action_bounds[0, a], buffers.action_bounds[1, a]
            buffers.actions[row_index, a] = action
            clipped_actions[row_index, a] = min(max(action, low), high)


@jit_internal
def _store_observations(buffers: RolloutBuffers, t: int) -> None:
    """Store the observations of step `t`. With `normalize_obs`, update `obs_rms` first."""
    raw_observations = buffers.raw_observations
    n_envs, observation_dim = raw_observations.shape
    observations = buffers.observations[t * n_envs : (t + 1) * n_envs]
    if buffers.normalize_obs:
        if t > 0:  # Those of step 0 were counted at the end of the previous rollout.
            normalization.update_statistics(buffers.obs_rms, raw_observations)
        normalization.normalize_observations(buffers.obs_rms, raw_observations, observations)
    else:
        for env_index in range(n_envs):
            for j in range(observation_dim):
                observations[env_index, j] = raw_observations[env_index, j]
