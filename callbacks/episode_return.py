"""A callback that logs every episode's return. SB3 logs only the mean of the last 100."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium.wrappers import NormalizeReward
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat

EpisodeSink = Callable[[int, Mapping[str, Any]], None]
EpisodeTotals = tuple[float, float]  # (return, length)
ZERO_TOTALS: EpisodeTotals = (0.0, 0)
UNKNOWN_TOTALS: EpisodeTotals = (math.nan, math.nan)
TAG = "episode/shaped_return"


class _SuspendedEpisodes(NamedTuple):
    """The unfinished episodes at the end of a call to `learn`."""

    last_obs: Any
    env_infos: list[Any]
    totals: list[EpisodeTotals]


# Stored by model, because each call to `learn` may have a new callback instance.
_SUSPENDED_EPISODES: WeakKeyDictionary[BaseAlgorithm, _SuspendedEpisodes] = WeakKeyDictionary()


class EpisodeReturnCallback(BaseCallback):
    """Write each episode's return to the model's `tensorboard_log`, or call `on_episode`.

    The return is the sum of the rewards that the model received, before normalization. The callback
    computes it, because `make_vec_env` puts its `Monitor` inside custom reward wrappers.

    :param on_episode: Called with the step and a dictionary of the return `r`, the length `l` and
        any `info["totals"]`. `r` and `l` are NaN if some of the episode's steps were taken without
        such a callback, for example by `evaluate_policy`.
    """

    def __init__(self, on_episode: EpisodeSink | None = None) -> None:
        super().__init__()
        self.on_episode = on_episode or self._write_to_tensorboard

    def _on_training_start(self) -> None:
        self._has_normalize_reward = all(self.training_env.env_is_wrapped(NormalizeReward))
        self._previous_totals = self._get_previous_totals()  # Steps before this call to `learn`.
        self._totals = [ZERO_TOTALS] * self.training_env.num_envs

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        for index, reward in enumerate(self._get_original_rewards().tolist()):
            episode_return, length = self._totals[index]
            self._totals[index] = episode_return + reward, length + 1
            if dones[index]:
                self._report_episode(index)
                self._totals[index] = self._previous_totals[index] = ZERO_TOTALS
        return True

    def _on_training_end(self) -> None:
        totals = list(map(_add_totals, self._previous_totals, self._totals, strict=True))
        suspended = _SuspendedEpisodes(self.model._last_obs, self._get_env_infos(), totals)
        _SUSPENDED_EPISODES[self.model] = suspended

    def _get_previous_totals(self) -> list[EpisodeTotals]:
        """Return the totals of each environment's current episode at the start of `learn`."""
        suspended = _SUSPENDED_EPISODES.get(self.model)
        if suspended is None or suspended.last_obs is not self.model._last_obs:
            episode_starts = np.asarray(self.model._last_episode_starts)
            return [ZERO_TOTALS if is_start else UNKNOWN_TOTALS for is_start in episode_starts]
        if all(map(operator.is_, suspended.env_infos, self._get_env_infos(), strict=True)):
            return list(suspended.totals)
        return [UNKNOWN_TOTALS] * len(suspended.totals)  # Other code has used the environment.

    def _get_env_infos(self) -> list[Any]:
        """Return the `VecEnv`'s latest info dictionaries, which a reset or a step replaces."""
        vec_env = self.training_env.unwrapped
        return [*vec_env.reset_infos, *getattr(vec_env, "buf_infos", ())]

    def _report_episode(self, index: int) -> None:
        info = self.locals["infos"][index]
        totals = self._totals[index]
        # If the lengths are equal, the whole episode lies within this call to `learn`.
        if _get_reported_length(info) != totals[1]:
            totals = _add_totals(self._previous_totals[index], totals)
        episode = {"r": totals[0], "l": totals[1]}
        if isinstance(info.get("totals"), dict):
            episode = info["totals"] | episode
        # TensorBoard keeps one point per step, so each environment logs at a distinct step.
        step = self.num_timesteps - len(self._totals) + index + 1
        self.on_episode(step, episode)

    def _get_original_rewards(self) -> Any:
        """Return this step's rewards, before `VecNormalize` and `NormalizeReward`."""
        vec_normalize = self.model.get_vec_normalize_env()
        rewards = vec_normalize.get_original_reward() if vec_normalize else self.locals["rewards"]
        if self._has_normalize_reward:
            variances = [rms.var for rms in self.training_env.get_attr("return_rms")]
            return rewards * np.sqrt(np.add(variances, self.training_env.get_attr("epsilon")))
        return rewards

    def _write_to_tensorboard(self, step: int, episode: Mapping[str, Any]) -> None:
        outputs = [
            output
            for output in self.logger.output_formats
            if isinstance(output, TensorBoardOutputFormat)
        ]
        if not outputs:
            raise ValueError("on_episode is None, and the model has no tensorboard_log")
        if math.isnan(episode["r"]):
            return
        for output in outputs:
            output.write({TAG: episode["r"]}, {TAG: ()}, step)


def _add_totals(first: EpisodeTotals, second: EpisodeTotals) -> EpisodeTotals:
    return first[0] + second[0], first[1] + second[1]


def _get_reported_length(info: dict[str, Any]) -> object:
    """Return the episode length that a `Monitor` or `RawStatistics` reports, or None."""
    match info:
        case {"episode": {"l": length}} | {"totals": {"length": length}}:
            return length
    return None
