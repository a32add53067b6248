"""Probe environments, which replace the script's environment and keep its spaces.

A probe is an immutable specification, and its dynamics hold the state of one instance. An
observation is two numbers in [-1, 1], and an action is one.
"""

import random
from collections import deque
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, ClassVar, Literal, NamedTuple, Self

from mountaincar_ppo.script_checker.trace import STOCHASTICITY_TEST_STEPS, CallSite, ScriptEpisode

type ProbeObservation = tuple[float, float]
SENTINEL_OBSERVATION = (0.9, -0.9)  # differs from every other observation
OBSERVATION_CYCLE = [(0.2, 0.6), (0.6, -0.2), (-0.2, -0.6), (-0.6, 0.2)]
# Constant, so that reward shaping responds to the sentinel equally at every episode length.
FINAL_OBSERVATION = (-0.4, 0.4)
STEP_COST = 2.0  # keeps returns below any early-stopping threshold
FIRST_EPISODE_LENGTH = 13  # if the first episode terminates early
ROUND_LENGTH = 3  # steps per round of `CreditAssignmentProbe`
CUE_REPEAT_PROBABILITY = 0.25
IMPULSE_REWARD = 100.0  # much larger than any reward shaping in the script


class ProbeStep(NamedTuple):
    observation: ProbeObservation
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    cue: float = 0.0


@dataclass(frozen=True)
class TruncationProbe:
    """Cycles through fixed observations until the script's time limit truncates the episode.

    Observations do not depend on actions, so two runs act identically until their updates differ.
    """

    sign: int = 1
    sign_site: CallSite | None = None  # if set, `sign` applies only there
    time_limits: tuple[tuple[CallSite, int], ...] = ()
    early_end: Literal["terminated", "truncated"] | None = None  # one step before the limit
    use_sentinel: bool = False  # as the final observation
    final_bonus: float = 0.0
    final_steps: tuple[int, ...] = ()  # if set, only these step indices count as final
    shorten_first_episode: bool = False  # so that truncations miss the ends of rollouts
    termination_step: int | None = None  # for a script that updates only after an episode

    def is_final_step(self, episode: ScriptEpisode) -> bool:
        if self.final_steps:
            return episode.step_indices[-1] in self.final_steps
        time_limit = episode.length + 1 if self.early_end else episode.length
        return (episode.site, time_limit) in self.time_limits

    def create_dynamics(self, _seed: int) -> TruncationDynamics:
        return TruncationDynamics(self)


class TruncationDynamics:
    def __init__(self, probe: TruncationProbe) -> None:
        self._probe = probe
        self._observations = cycle(OBSERVATION_CYCLE)
        self._n_steps = 0

    def reset(self) -> ProbeObservation:
        return next(self._observations)

    def step(self, action: float, episode: ScriptEpisode) -> ProbeStep:
        probe = self._probe
        observation = next(self._observations)
        reward = 0.5 * (action + observation[0])
        if probe.sign_site in (None, episode.site):
            reward *= probe.sign
        reward -= STEP_COST
        self._n_steps += 1
        if not probe.is_final_step(episode):
            is_shortened = probe.shorten_first_episode and self._n_steps == FIRST_EPISODE_LENGTH
            terminated = is_shortened or episode.length == probe.termination_step
            return ProbeStep(observation, reward, terminated)
        return ProbeStep(
            SENTINEL_OBSERVATION if probe.use_sentinel else FINAL_OBSERVATION,
            reward + probe.final_bonus,
            terminated=probe.early_end == "terminated",
            truncated=probe.early_end == "truncated",
        )


class DelayedReward(NamedTuple):
    """A reward of `weight` × the action at `step` of a round, given `delay` steps later."""

    step: int
    delay: int
    weight: float


def create_delayed_rewards(delay: int, weight: float) -> tuple[DelayedReward, ...]:
    """Return one `DelayedReward` for each step of a round."""
    return tuple(DelayedReward(step, delay, weight) for step in range(ROUND_LENGTH))


@dataclass(frozen=True)
class CreditAssignmentProbe:
    """Rounds of `ROUND_LENGTH` steps, whose reward is `sign` × the sum of the `rewards` due.

    With `use_cue`, the observation gives the sign of the rewarded action. Otherwise an episode's
    first observation holds the previous episode's mean action, which a critic can learn from.
    """

    rewards: tuple[DelayedReward, ...]
    use_cue: bool = False
    truncate: bool = False  # end episodes by truncation instead of termination
    sign: int = 1
    extra_rewards: tuple[float, ...] = ()  # indexed by the step of the run
    episode_length: int = ROUND_LENGTH

    def create_dynamics(self, seed: int) -> CreditAssignmentDynamics:
        return CreditAssignmentDynamics(self, seed)


class CreditAssignmentDynamics:
    """The observation is the cue and the progress through the round."""

    def __init__(self, probe: CreditAssignmentProbe, seed: int) -> None:
        self._probe = probe
        self._rng = random.Random(seed)
        self._cue = 1.0
        self._step = 0
        size = ROUND_LENGTH + 1
        # The step within the round and the action × cue, newest first.
        self._history = deque([(-1, 0.0)] * size, maxlen=size)

    def reset(self) -> ProbeObservation:
        self._sample_cue()
        self._step = 0
        if self._probe.use_cue:
            return 0.6 * self._cue, -0.6
        last_round = list(self._history)[:ROUND_LENGTH]
        return 0.9 * (sum(action for _, action in last_round) / ROUND_LENGTH), -0.6

    def step(self, action: float, episode: ScriptEpisode) -> ProbeStep:
        probe = self._probe
        cue = self._cue if probe.use_cue else 1.0
        self._history.appendleft((self._step, cue * action))
        reward = probe.sign * self._compute_reward(episode.step_indices[-1])

        self._sample_cue()
        self._step = (self._step + 1) % ROUND_LENGTH
        done = episode.length % probe.episode_length == 0
        progress = 0.6 if done else 0.4 * self._step - 0.6
        return ProbeStep(
            (0.6 * self._cue, progress),
            reward,
            terminated=done and not probe.truncate,
            truncated=done and probe.truncate,
            cue=cue,
        )

    def _compute_reward(self, step_index: int) -> float:
        reward = 0.0
        for delayed in self._probe.rewards:
            step, action = self._history[delayed.delay]
            if step == delayed.step:
                reward += delayed.weight * action
        if step_index < len(self._probe.extra_rewards):
            reward += self._probe.extra_rewards[step_index]
        return reward

    def _sample_cue(self) -> None:
        """Flip the cue on most steps, so that an off-by-one observation reverses the gradient."""
        if self._rng.random() >= CUE_REPEAT_PROBABILITY:
            self._cue = -self._cue


@dataclass(frozen=True)
class ImpulseRewardProbe:
    """Gives `sign` × `IMPULSE_REWARD` on one step of one episode, and 0 on every other step.

    The first episode terminates early, so that later episodes do not end where a rollout does.
    """

    episode_index: int | None  # None selects Gymnasium's first autoreset step
    site: CallSite
    termination_step: int | None  # as in `TruncationProbe`
    step: int = 1
    sign: int = 1

    def create_dynamics(self, _seed: int) -> ImpulseRewardDynamics:
        return ImpulseRewardDynamics(self)


class ImpulseRewardDynamics:
    """Only the first instance that steps in a process gives the reward."""

    _stepped_instances: ClassVar[list[ImpulseRewardDynamics]] = []

    def __init__(self, probe: ImpulseRewardProbe) -> None:
        self._probe = probe
        self._observations = cycle(OBSERVATION_CYCLE)
        self._episode_index = -1

    def reset(self) -> ProbeObservation:
        return next(self._observations)

    def step(self, action: float, episode: ScriptEpisode) -> ProbeStep:
        probe = self._probe
        reward = 0.0
        if episode.length == 1 and episode.site == probe.site:
            self._episode_index += 1
            self._stepped_instances.append(self)
        is_target = (self._episode_index, episode.length) == (probe.episode_index, probe.step)
        if is_target and episode.site == probe.site and self._stepped_instances[0] is self:
            reward = probe.sign * IMPULSE_REWARD
        length = FIRST_EPISODE_LENGTH if self._episode_index <= 0 else probe.termination_step
        return ProbeStep(self.reset(), reward, terminated=episode.length == length)


type ProbeSpec = TruncationProbe | CreditAssignmentProbe | ImpulseRewardProbe


class TrainingSite(NamedTuple):
    """A call site whose episodes the script trains on."""

    site: CallSite
    time_limit: int | None
    is_stochastic: bool  # if so, a deterministic episode at this site is an evaluation

    def is_evaluation(self, episode: ScriptEpisode) -> bool:
        is_classified = episode.length >= STOCHASTICITY_TEST_STEPS
        return self.is_stochastic and is_classified and not episode.is_stochastic


@dataclass(frozen=True)
class RealEnvSpec:
    """Keeps the script's environment, and reports the returns of its training episodes."""

    training_sites: tuple[TrainingSite, ...]
    step_penalty: float


@dataclass(frozen=True)
class ProbeRunConfig[Probe: ProbeSpec | RealEnvSpec = ProbeSpec | RealEnvSpec]:
    """One run of a script, which stops at `max_steps` or `max_updates`."""

    probe: Probe
    seed: int
    max_steps: int
    max_updates: int | None = None
    record_updates: bool = False  # fill `Trace.updates`, which slows torch down

    def with_probe(self, **overrides: Any) -> Self:
        return replace(self, probe=replace(self.probe, **overrides))

    def with_both_signs(self) -> tuple[Self, Self]:
        return self, self.with_probe(sign=-1)
