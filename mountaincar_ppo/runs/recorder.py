"""Logging, evaluation and checkpointing during a run, for any trainer."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from mountaincar_ppo.envs.baselines import Baseline, measure_baseline
from mountaincar_ppo.envs.info_metrics import get_column_names
from mountaincar_ppo.envs.policy_evaluation import (
    Episode,
    EvaluationResult,
    evaluate_final_policy,
)
from mountaincar_ppo.envs.spaces import get_action_bounds
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.envs.train_eval_gap import detect_train_eval_gap
from mountaincar_ppo.envs.training_envs import open_training_envs, record_episodes, replay_episodes
from mountaincar_ppo.numerics.arrays import (
    Array,
    Arrays,
    add_prefix,
    extract_prefixed,
    require_finite,
)
from mountaincar_ppo.policies.factory import create_policy
from mountaincar_ppo.runs.best_model import BestModelTracker
from mountaincar_ppo.runs.callback_summaries import extract_hparams, prefix_reserved_tags
from mountaincar_ppo.runs.code_version import Checksums
from mountaincar_ppo.runs.episode_history import EpisodeHistory
from mountaincar_ppo.runs.file_utils import iter_numbered_paths, wrap_read_errors
from mountaincar_ppo.runs.logger import LogOffsets, RunLogger, UpdateRow
from mountaincar_ppo.runs.media import MediaLogger, TrajectoryRecorder
from mountaincar_ppo.runs.migrations import migrate_checkpoint_state, to_document
from mountaincar_ppo.runs.protocols import TrainerClass
from mountaincar_ppo.runs.run import (
    CHECKPOINT,
    FINAL,
    INITIAL,
    Run,
    Summary,
    get_evaluation_task,
    get_snapshot_filename,
)
from mountaincar_ppo.runs.tensorboard import (
    CALLBACK_PREFIX,
    FINAL_RETURN_TAG,
    encode_description_events,
    encode_hparams_event,
    encode_text_event,
)
from mountaincar_ppo.runs.version_recorder import VersionRecorder

MIN_CHECKPOINT_INTERVAL_SECONDS = 2.0
MAX_CHECKPOINT_TIME_FRACTION = 0.02


class KnownBaseline(NamedTuple):
    """The baseline of a finished run, with what another run must share in order to reuse it."""

    task: Task
    n_episodes: int
    env_checksums: Checksums
    baseline: Baseline


class RunRecorder:
    """Runs a trainer from its last checkpoint, if any, and writes the run directory.

    :param run: The run, which must be locked.
    :param workers: The run's environment workers.
    :param versions: The recorder of the run's code version.
    :param known_baselines: The baselines that it may reuse.
    :param log_animation: Whether to log an episode of the final policy as a GIF.
    """

    def __init__(
        self,
        run: Run,
        workers: EnvWorkerPool,
        versions: VersionRecorder,
        known_baselines: Sequence[KnownBaseline] = (),
        log_animation: bool = False,
    ) -> None:
        self.run = run
        self.config = run.config
        self.settings = run.config.settings
        self.task = Task.from_config(run.config)
        self.workers = workers
        self._versions = versions
        self._known_baselines = known_baselines
        self._log_animation = log_animation
        self._rollout_samples: dict[str, Array] = {}  # of the latest rollout, by tag
        self.episodes = EpisodeHistory()
        self.step = 0
        self.seconds = 0.0
        self._best_model_tracker = BestModelTracker(run, workers, self._log_evaluation)
        self._custom_hparams: dict[str, Any] = {}
        self._has_pending_hparams = False
        self._start_time = self._next_checkpoint_time = 0.0

    def record(self, trainer_class: TrainerClass) -> None:
        """Train, save the model, evaluate it, and mark the run as finished."""
        with ExitStack() as stack:
            model = self._train_model(trainer_class, stack)
            self._versions.protect_outputs()
            summary = self._evaluate_final_model(model)
            self.logger.sync()
        self._versions.save()
        self.run.finish(summary)

    def _train_model(self, trainer_class: TrainerClass, stack: ExitStack) -> Arrays:
        """Train and save the final model, which then survives a failed evaluation."""
        is_resumed = (self.run.path / CHECKPOINT).exists()
        output_directory = self._get_resumed_directory() if is_resumed else self.run.path
        with open_training_envs(self.config, output_directory, self.workers) as self.envs:
            self._versions.add_env(self.envs[0])
            self.trainer = trainer_class(self.config, self.envs)
            logger = self._resume_run() if is_resumed else self._start_run()
            self.logger = stack.enter_context(logger)
            self._media = MediaLogger(self.config, self.logger)
            self._start_time = time.perf_counter() - self.seconds
            self.step = self.trainer.learn(self)
            self.seconds = time.perf_counter() - self._start_time
            self.logger.flush()
            model = self.trainer.get_parameters()
            self.run.write_arrays(FINAL, model)
            for name, content in self.trainer.export_files().items():
                self.run.write(name, content)
        del self.trainer, self.envs  # An environment without `close` must be collected.
        self._log_hparams()
        if self.step < self.settings.n_timesteps:
            self.run.add_note(
                f"A callback stopped training at step {self.step:,} of"
                f" {self.settings.total_steps:,}: its _on_step returned False or None."
            )
        return model

    def on_episode_end(self, step: int, totals: Mapping[str, Any]) -> None:
        """Log an episode, and update the episode statistics."""
        episode = Episode.from_totals(totals)
        self.episodes.add_episode(episode)
        self.logger.log_episode(step, episode)

    def on_rollout_collected(self, actions: Array, advantages: Array) -> None:
        """Keep the samples, in case a histogram is due after the update."""
        self._rollout_samples = {"rollout/actions": actions, "rollout/advantages": advantages}

    def on_update_end(self, step: int, metrics: dict[str, float]) -> None:
        """Log an update, and save a snapshot, evaluate or checkpoint if that is due."""
        previous_step, self.step = self.step, step
        self._log_hparams()
        if not self.trainer.has_finite_parameters():
            raise FloatingPointError(
                f"NaN or infinity in the model at step {step:,}; try a lower learning_rate"
            )
        has_steps_left = step < self.settings.n_timesteps
        if _is_due(self.config.save_freq, previous_step, step):
            self.run.write_arrays(get_snapshot_filename(step), self.trainer.get_parameters())
        if has_steps_left and _is_due(self.config.eval_freq, previous_step, step):
            lengths = [episode.length for episode in self.episodes.recent]
            mean_length = fmean(lengths) if lengths else self.task.time_limit or step
            self._best_model_tracker.submit_model(step, self.trainer.get_parameters(), mean_length)
        if not has_steps_left or _is_due(self._media.interval, previous_step, step):
            self._media.log_histograms(step, self._rollout_samples)
            if recorder := self._best_model_tracker.trajectories.pop(step, None):
                self._media.log_heatmaps(step, recorder)
        self.seconds = time.perf_counter() - self._start_time
        self._log_update(metrics)
        if has_steps_left and time.perf_counter() >= self._next_checkpoint_time:
            self._save_checkpoint()

    def on_summary(self, step: int, summary: Any) -> None:
        """Log a custom callback's summary, without overwriting the built-in tags."""
        hparams = extract_hparams(summary)
        if hparams is None:
            prefix_reserved_tags(summary)
            self.logger.log_summary(step, summary)
        elif hparams:
            self._custom_hparams |= hparams
            self.logger.log_event(encode_text_event(f"{CALLBACK_PREFIX}hparams", hparams))

    def _get_resumed_directory(self) -> Path:
        """Return an unused output directory, because new wrappers would truncate their files."""
        return next(
            path for path in iter_numbered_paths(self.run.path / "resumed") if not path.exists()
        )

    def _start_run(self) -> RunLogger:
        """Load the trained agent, if any, and open new logs."""
        if self.config.trained_agent:
            with wrap_read_errors(self.run.path / INITIAL):
                self.trainer.set_parameters(self.run.read_arrays(INITIAL))
        self._has_pending_hparams = True
        return self._open_logger(None)

    def _open_logger(self, resume_offsets: LogOffsets | None) -> RunLogger:
        description = encode_description_events(self.config)
        return RunLogger(
            self.run.path,
            description,
            resume_offsets,
            self.run.tensorboard_offset,
            self.settings.info_keywords,
        )

    def _log_hparams(self) -> None:
        """Write the HParams event once. It is deferred to include the callbacks' values."""
        if self._has_pending_hparams:
            self.logger.log_event(encode_hparams_event(self.config, self._custom_hparams))
            self._has_pending_hparams = False

    def _evaluate_final_model(self, model: Arrays) -> Summary:
        policy = create_policy(model, self.config, seed=0)
        result, preset_result = evaluate_final_policy(policy, self.config, self.workers)
        score = (preset_result or result).shaped_return
        require_finite(np.array([result.shaped_return, score]), "the final evaluation's rewards")
        is_same_task = self._best_model_tracker.task == self.task
        self._best_model_tracker.finish(self.step, model, result if is_same_task else None)
        if self.task.is_custom or self.settings.callback:
            gap = detect_train_eval_gap(
                policy, self.task, list(self.episodes.recent), result, self.workers, self.step
            )
            if gap:
                self.run.add_note(gap)
        metrics = {
            "score": score,
            "shaped_return": result.shaped_return,
            "raw_return": result.raw_return,
            "length": result.length,
            "success_rate": result.success_rate,
        }
        column_names = get_column_names(self.settings.info_keywords)
        metrics |= {column_names[keyword]: mean for keyword, mean in result.info.items()}
        scalars = {f"final/{name}": value for name, value in metrics.items()}
        self.logger.log_scalars(self.step, scalars | {FINAL_RETURN_TAG: score})
        self._log_final_media(policy)
        return Summary(
            **self.config.get_identity(),
            timesteps=self.step,
            train_seconds=self.seconds,
            episodes=self.episodes.count,
            eval=result,
            eval_on_preset_task=preset_result,
            baseline=self._get_baseline(),
        )

    def _log_final_media(self, policy: Any) -> None:
        if self.config.eval_freq:
            recorder = self._best_model_tracker.trajectories.get(self.step)
            self._media.log_heatmaps(self.step, recorder or TrajectoryRecorder(policy))
        if self._log_animation:
            self._media.log_animation(self.step, policy)

    def _get_baseline(self) -> Baseline | None:
        """Evaluate the random policy, unless a report can do so or a finished run already has."""
        if not (self.task.is_custom or self.task.env_kwargs):
            return None
        version = self._versions.get_version()
        task = get_evaluation_task(self.config, version.wrappers_modify_env)
        n_episodes = self.config.final_eval_episodes
        for known in self._known_baselines:
            is_same_task = (known.task, known.n_episodes) == (task, n_episodes)
            if is_same_task and known.env_checksums == version.environment:
                return known.baseline
        return measure_baseline(task, n_episodes, self.workers)

    def _log_evaluation(self, step: int, result: EvaluationResult) -> None:
        self.logger.log_scalars(
            step,
            {
                "eval/mean_reward": result.shaped_return,
                "eval/mean_ep_length": result.length,
                "eval/success_rate": result.success_rate,
            },
        )

    def _log_update(self, metrics: dict[str, float]) -> None:
        rollout_scalars, last10_return, best_return = self.episodes.get_statistics()
        scalars = {**metrics, "time/fps": self.step / self.seconds, **rollout_scalars}
        self.logger.log_scalars(self.step, scalars)
        kl = metrics.get("train/approx_kl", metrics.get("train/kl_divergence_loss", math.nan))
        std = metrics.get("train/std", math.nan)
        self.logger.log_update(
            UpdateRow(self.step, self.seconds, last10_return, best_return, std, kl)
        )

    def _save_checkpoint(self) -> None:
        """Write checkpoint.npz, and schedule the next checkpoint."""
        start_time = time.perf_counter()
        recorder_state = {
            "config": to_document(self.config),
            "log_sizes": self.logger.sync(),
            "recent": list(self.episodes.recent),
            "totals": [
                self.episodes.count,
                self.seconds,
                self.episodes.best_return,
                self._best_model_tracker.best_return,
            ],
            "evaluation_steps": self._best_model_tracker.n_steps,
            "observations": self.trainer.get_observations().tolist(),
        }
        state = self.trainer.get_state() | add_prefix("episodes.", record_episodes(self.envs))
        state |= add_prefix("pending.", self._best_model_tracker.get_pending_arrays())
        arrays = add_prefix("trainer.", state)
        arrays["recorder"] = np.array(json.dumps(recorder_state).encode())
        self._versions.save()
        self.run.write_arrays(CHECKPOINT, arrays)
        duration = time.perf_counter() - start_time
        interval = max(MIN_CHECKPOINT_INTERVAL_SECONDS, duration / MAX_CHECKPOINT_TIME_FRACTION)
        self._next_checkpoint_time = start_time + interval

    def _resume_run(self) -> RunLogger:
        """Restore the checkpoint, and open the logs at its offsets."""
        state, recorder_state = self.run.read_checkpoint()
        with wrap_read_errors(self.run.path / CHECKPOINT):
            state = migrate_checkpoint_state(recorder_state, state, get_action_bounds(self.envs[0]))
            observations = replay_episodes(self.envs, extract_prefixed("episodes.", state))
            self.trainer.restore_state(state, observations)
            self.step = int(state["counters"][0])
            recent = [Episode(*fields) for fields in recorder_state["recent"]]
            episode_count, self.seconds, best_return, best_mean = recorder_state["totals"]
            self.episodes = EpisodeHistory(recent, episode_count, best_return)
            tracker = self._best_model_tracker
            tracker.best_return = best_mean
            tracker.n_steps = recorder_state.get("evaluation_steps", 0)  # Added in format 4.
            tracker.set_pending_arrays(extract_prefixed("pending.", state))
            log_sizes = [int(size) for size in recorder_state["log_sizes"]]
        saved_observations = recorder_state.get("observations", observations)
        if not (np.array_equal(observations, saved_observations) and self.task.is_replayable):
            self.run.add_note(
                f"The resume at step {self.step:,} is not exact: the environment keeps state that"
                " a replay cannot restore. The weights and the step count are unaffected."
            )
        if reason := self.config.inexact_resume_reason:
            self.run.add_note(f"The resume at step {self.step:,} is not exact: {reason}.")
        if self.settings.callback:
            self.run.add_note(f"The resume at step {self.step:,} reset the state of the callbacks.")
        return self._open_logger(LogOffsets(self.step, log_sizes))


def _is_due(interval: int | None, previous_step: int, step: int) -> bool:
    """Return whether a multiple of `interval` lies after `previous_step`, up to `step`."""
    return interval is not None and step // interval > previous_step // interval
