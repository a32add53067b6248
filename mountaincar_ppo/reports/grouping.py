"""Group runs that differ only in their seed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from mountaincar_ppo.config.algorithms import INHOUSE_PPO, SB3_PPO
from mountaincar_ppo.config.run_config import ConfigKey, RunConfig
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.reports.versions import Version, assign_versions
from mountaincar_ppo.runs.run import Run
from wrappers.step_penalty import shaped_return

_ALGORITHM_LABELS = {
    SB3_PPO: "SB3 PPO",
    INHOUSE_PPO: "In-house PPO",
    "ppo_lstm": "Recurrent PPO",
    "qrdqn": "QR-DQN",
    "crossq": "CrossQ",
}


def get_algorithm_label(algo: str) -> str:
    """Return the name of `algo` in tables, legends and captions.

    >>> [get_algorithm_label(algo) for algo in ("ppo", "td3", "my_module.MyPPO")]
    ['SB3 PPO', 'TD3', 'MyPPO']
    """
    module_name, _, class_name = algo.replace(":", ".").rpartition(".")
    return class_name if module_name else _ALGORITHM_LABELS.get(algo, algo.upper())


@dataclass(frozen=True, eq=False)
class SeedGroup:
    """The runs of one configuration and code version, with one run per seed."""

    variant: str
    runs: tuple[Run, ...]  # finished runs only
    failed: tuple[Run, ...] = ()
    superseded: tuple[Run, ...] = ()  # by a newer run of the same seed
    version: Version = Version()  # noqa: RUF009  # It is immutable.
    is_class_name_ambiguous: bool = False  # whether another algorithm has the same label

    @property
    def first_run(self) -> Run:
        return (self.runs or self.failed)[0]

    @property
    def config(self) -> RunConfig:
        return self.first_run.config

    @property
    def algo(self) -> str:
        """The `--algo` value, which is an import path for a custom class."""
        return str(self.config.get_identity()["algo"])

    @property
    def algo_label(self) -> str:
        return self.algo if self.is_class_name_ambiguous else get_algorithm_label(self.algo)

    @property
    def name(self) -> str:
        """The identifier in CSV and JSON output."""
        return f"{self.variant} {self.algo}"

    @property
    def label(self) -> str:
        """The text in tables, legends and captions."""
        return f"{self.algo_label}, {self.variant}"

    @property
    def n_seeds(self) -> int:
        return len(self.runs) + len(self.failed)

    @property
    def timesteps(self) -> int:
        """The minimum number of training steps over the seeds."""
        return min(run.total_timesteps for run in self.runs)

    @property
    def time_limit(self) -> int | None:
        return self.config.settings.max_episode_steps

    @property
    def task(self) -> Task:
        """The task of the final evaluation."""
        return self.first_run.evaluation_task

    @property
    def env_version(self) -> str:
        """The version id of the evaluation environment, or "" if all groups share it."""
        return "" if self.first_run.reevaluation else self.version.environment

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings, with the steps of a `trained_agent` added to `n_timesteps`."""
        settings = self.config.settings.to_dict(self.config.algo)
        settings["n_timesteps"] += self.config.agent_steps
        return settings

    @property
    def returns(self) -> list[float]:
        """The mean return of each finished run's final evaluation."""
        return [run.summary.score.shaped_return for run in self.runs]

    @cached_property
    def info(self) -> dict[str, float]:
        """The mean over seeds of each metric in `info_keywords`."""
        infos = [run.summary.score.info for run in self.runs]
        keywords = infos[0] if infos else {}
        return {keyword: fmean(info[keyword] for info in infos) for keyword in keywords}

    @cached_property
    def curves(self) -> list[tuple[Array, Array]]:
        return [get_training_curve(run) for run in self.runs]

    @property
    def median_run(self) -> Run:
        sorted_runs = sorted(self.runs, key=lambda run: run.summary.score.shaped_return)
        return sorted_runs[(len(sorted_runs) - 1) // 2]


def get_training_curve(run: Run) -> tuple[Array, Array]:
    """Return each training episode's last step, and its return with the preset's step penalty."""
    episodes = run.read_episodes()
    lengths = episodes["length"]
    penalty = run.config.preset_settings.step_penalty
    terminated = (lengths != run.config.settings.max_episode_steps) | (episodes["success"] == 1)
    returns = shaped_return(episodes["raw_return"], penalty, lengths, terminated)
    return episodes["step"] + run.config.agent_steps, returns


def has_result(run: Run) -> bool:
    """Return whether `run` finished, or failed for a reason other than the infrastructure.

    A crashed worker or a full disk is no evidence about the settings.
    """
    return run.status != "unfinished" and run.failure_kind != "infrastructure"


def group_runs(runs: Iterable[Run]) -> list[SeedGroup]:
    """Group runs by configuration, evaluation task and code version, ignoring preset names.

    :param runs: Runs in any state. Those without a result are skipped.
    :return: The groups, in order of first appearance.
    """
    completed_runs = [run for run in runs if has_result(run)]
    versions = assign_versions(completed_runs)
    runs_by_key: defaultdict[tuple[ConfigKey, Task, Version], list[Run]] = defaultdict(list)
    for run in completed_runs:
        runs_by_key[run.config.config_key, run.evaluation_task, versions[run]].append(run)
    run_lists = [sorted(members, key=Run.get_creation_sort_key) for members in runs_by_key.values()]
    variants = _get_unique_variant_names([members[0].config for members in run_lists])
    groups = [
        _create_group(variant, members, versions[members[0]])
        for variant, members in zip(variants, run_lists, strict=True)
    ]
    label_counts = Counter(map(get_algorithm_label, {group.algo for group in groups}))
    return [
        replace(group, is_class_name_ambiguous=label_counts[group.algo_label] > 1)
        for group in groups
    ]


def _create_group(variant: str, runs: Sequence[Run], version: Version) -> SeedGroup:
    """Create a group from `runs`, sorted oldest first. The newest run of each seed is used."""
    newest_by_seed = {run.config.seed: run for run in runs}
    newest_runs = [newest_by_seed[seed] for seed in sorted(newest_by_seed)]
    # Without a reevaluation, the ranking's title shows the environment version.
    if version.environment and any(run.reevaluation for run in newest_runs):
        variant += f" (trained on environment {version.environment})"
    if version.training:
        variant += f" (code {version.training})"
    return SeedGroup(
        variant,
        runs=tuple(run for run in newest_runs if run.finished),
        failed=tuple(run for run in newest_runs if not run.finished),
        superseded=tuple(run for run in runs if newest_by_seed[run.config.seed] is not run),
        version=version,
    )


def _get_unique_variant_names(configs: Sequence[RunConfig]) -> list[str]:
    """Return each variant name, extended with the settings that distinguish duplicate names."""
    settings_by_name: defaultdict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)
    keys = [(config.env, config.variant, config.get_identity()["algo"]) for config in configs]
    for config, key in zip(configs, keys, strict=True):
        settings_by_name[key].append(_get_distinguishing_settings(config))
    names = []
    for config, key in zip(configs, keys, strict=True):
        parts = [config.variant]
        for setting, value in _get_distinguishing_settings(config).items():
            if any(
                setting not in duplicate or duplicate[setting] != value
                for duplicate in settings_by_name[key]
            ):
                parts.append(f"{setting}:{format_value(value)}")
        names.append(" ".join(parts))
    return names


def _get_distinguishing_settings(config: RunConfig) -> dict[str, Any]:
    return config.settings.to_dict(config.algo) | {"weights": config.agent_checksum}
