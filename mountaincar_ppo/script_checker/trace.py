"""The data exchanged with a script's subprocess: compatibility options in, a trace out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mountaincar_ppo.numerics.arrays import Array

STOCHASTICITY_TEST_STEPS = 3  # initial steps of an episode at which RNG states are compared


class GymApiVersion(NamedTuple):
    """The return values of `reset` and `step`. Gym 0.26 changed both."""

    reset_returns_info: bool
    step_returns_five: bool

    @property
    def is_mixed(self) -> bool:
        return self.reset_returns_info != self.step_returns_five


NEW_API = GymApiVersion(reset_returns_info=True, step_returns_five=True)
OLD_API = GymApiVersion(reset_returns_info=False, step_returns_five=False)
MIXED_APIS = (GymApiVersion(True, False), GymApiVersion(False, True))


class CompatibilityOptions(NamedTuple):
    """The adaptations that a script needs in order to run deterministically."""

    env_id: str | None = None  # the environment to check, if the script trains on several
    api: GymApiVersion = NEW_API
    force_cpu: bool = False
    replace_seeds: bool = False
    fix_broadcasts: bool = False  # on probes only, so that other bugs remain detectable


class CallSite(NamedTuple):
    """The call stacks that create and step an environment. They tell training from evaluation."""

    make_stack: tuple[str, ...]
    step_stack: tuple[str, ...]


@dataclass
class ScriptEpisode:
    """A finished or running episode."""

    site: CallSite
    first_step: int
    env_key: int  # identifies the environment instance
    length: int = 0
    step_indices: list[int] = field(default_factory=list)  # into the per-step lists of `Trace`
    is_done: bool = False
    was_terminated: bool = False  # by the probe, at the latest step
    is_stochastic: bool = False  # the RNG state changed between each of the initial steps


@dataclass
class UpdateRecord:
    """The probability ratio and the loss of an update's first minibatch."""

    ratio_location: str
    max_ratio_error: float  # max |ratio − 1|
    outlier_fraction: float  # of the samples, with a ratio far from 1
    confounder: str  # a legitimate cause of a ratio other than 1
    fraction_at_bounds: float | None  # of the actions passed to the log-probability, if observed
    loss_location: str = ""
    entropy_coefficient: float | None = None


class RequestedEnv(NamedTuple):
    """The environment that a script passed to `gym.make`."""

    id: str
    kwargs: dict[str, Any]
    is_discrete: bool
    action_size: int  # the number of dimensions, or of discrete actions
    clips_actions: bool  # an out-of-bounds action gives the same transition as the bound


@dataclass
class Trace:
    """The record of one run. Actions are scaled to [-1, 1] and averaged over dimensions."""

    actions: list[float] = field(default_factory=list)
    # Equal to `actions`, except for a discrete action whose probabilities were observed.
    expected_actions: list[float] = field(default_factory=list)
    n_steps_without_probabilities: int = 0
    cues: list[float] = field(default_factory=list)  # the sign of the rewarded action
    action_magnitudes: list[float] = field(default_factory=list)  # largest absolute component
    episodes: list[ScriptEpisode] = field(default_factory=list)
    envs: dict[tuple[str, ...], RequestedEnv] = field(default_factory=dict)  # by `make_stack`
    env_ids: dict[str, None] = field(default_factory=dict)  # an ordered set of all created ids
    substitutions: dict[str, str] = field(default_factory=dict)  # of deprecated ids and calls
    updates: list[UpdateRecord] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)  # summed by `n_steps` at `backward`
    advantages: list[Array] = field(default_factory=list)  # per minibatch
    broadcast_message: str = ""
    n_steps: int = 0
    n_updates: int = 0  # all optimizer steps between two environment steps count as one
    impulse_step: int | None = None  # `n_steps` when the impulse reward was given
    n_reset_steps: int = 0
    optimizer_maximizes: bool = False
    imports_gym: bool = False
    normalizes_observations: bool = False
    exited_normally: bool = False  # before the runner's limits stopped it
    requested_window: bool = False
    has_time_feature: bool = False
    error: str = ""
    exception: str = ""

    @property
    def max_episode_length(self) -> int:
        return max(episode.length for episode in self.episodes)

    def find_first_difference(self, other: Trace) -> int | None:
        """Return the first step at which the expected actions differ, or None."""
        actions, other_actions = self.expected_actions, other.expected_actions
        n_common = min(len(actions), len(other_actions))
        steps = np.flatnonzero(np.not_equal(actions[:n_common], other_actions[:n_common]))
        if len(steps):
            return int(steps[0])
        return None if len(actions) == len(other_actions) else n_common

    def has_same_actions(self, other: Trace) -> bool:
        return self.find_first_difference(other) is None
