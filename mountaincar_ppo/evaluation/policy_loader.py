"""Loading of the policies to evaluate: runs' models, SB3 zip files and custom functions."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from mountaincar_ppo.config.algorithms import SB3_PPO
from mountaincar_ppo.config.presets import DEFAULT_ENV, Presets
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.settings import validate_model
from mountaincar_ppo.config.values import Count
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.file_redirection import import_env_for_evaluation
from mountaincar_ppo.envs.observations import describe_inputs, get_source_space, is_flat_box
from mountaincar_ppo.envs.policy_evaluation import Policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.evaluation.custom_policy import CustomPolicy
from mountaincar_ppo.policies.adapters import UnflatteningPolicy
from mountaincar_ppo.policies.numpy_policy import has_matching_spaces
from mountaincar_ppo.runs.discovery import find_runs, list_runs
from mountaincar_ppo.runs.loading import find_snapshot, list_snapshot_steps, load_run_policy
from mountaincar_ppo.runs.run import BEST, FINAL, Run, get_short_name, get_snapshot_filename
from mountaincar_ppo.runs.trust import EVALUATION_CODE_KEYS, POLICY_CODE_KEYS, require_trust
from wrappers.types import Env
lazy from mountaincar_ppo.sb3.external_models import (
    ExternalModel,
    ExternalSb3Policy,
    load_external_model,
)

TASK_KEYS = ("step_penalty", "max_episode_steps", "env_kwargs")
ALL_SNAPSHOTS = "all"


class EvaluationTarget(NamedTuple):
    """A policy and the task to evaluate it on."""

    name: str
    identity: dict[str, Any]  # The first fields of its `--json` row.
    task: Task
    info_keywords: tuple[str, ...]
    create_policy: Callable[[int], Policy]  # Takes the seed for sampled actions.
    run: Run | None = None
    model_file: str | None = None  # Relative to the run's directory.
    step: int | None = None  # The step of a snapshot.
    is_function: bool = False

    @property
    def label(self) -> str:
        """The name, with the step of a snapshot."""
        return self.name if self.step is None else f"{self.name}, step {self.step:,}"


class PolicyLoader(NamedTuple):
    """Creates evaluation targets, given evaluate.py's options that select a policy and a task."""

    overrides: Mapping[str, Any]
    load_best: bool
    checkpoint: int | str | None
    env: str | None
    vec_normalize: str | None
    trust: bool
    env_checker: EnvChecker

    def load_path(self, path: Path) -> list[EvaluationTarget]:
        """Load a zip file, the only zip file in a directory, or all runs under a directory."""
        if path.is_dir() and not list_runs(path):
            zip_paths = sorted(path.glob("*.zip"))
            if len(zip_paths) > 1:
                raise InputError(
                    f"{path} contains {len(zip_paths)} models; name one, such as {zip_paths[0]}"
                )
            if zip_paths:
                path = zip_paths[0]
        if path.suffix == ".zip" and not path.is_dir():
            return [self._load_zip_file(path)]
        return [target for run in find_runs(path) for target in self.load_run(run)]

    def load_run(self, run: Run) -> list[EvaluationTarget]:
        """Return a target for each selected model of `run`, without creating an environment."""
        config = run.config
        if self.env not in (None, config.env):
            raise InputError(f"{run.path} was trained on {config.env}, but --env is {self.env}")
        code_keys = (*EVALUATION_CODE_KEYS, *POLICY_CODE_KEYS)
        require_trust(run.path, config, code_keys, self.trust, self.env)
        task, info_keywords = self._apply_overrides(config)
        targets = []
        for model_file, step in self._select_models(run):
            identity = {"run": str(run.path), "variant": config.variant, **config.get_identity()}
            identity["model"] = model_file.removesuffix(".npz")
            factory = partial(load_run_policy, run, model_file)
            target = EvaluationTarget(run.short_name, identity, task, info_keywords, factory)
            targets.append(target._replace(run=run, model_file=model_file, step=step))
        return targets

    def load_function(
        self, function: Any, other_targets: list[EvaluationTarget]
    ) -> list[EvaluationTarget]:
        """Return a target for each task of `other_targets`, or else for the default preset's."""
        keywords_by_task = {target.task: target.info_keywords for target in other_targets}
        if not keywords_by_task:
            env = self.env or DEFAULT_ENV
            import_env_for_evaluation(env)
            settings = Presets(env).get_settings("default", SB3_PPO)
            fields = {"algo": SB3_PPO, "env": env, "preset": "default", "settings": settings}
            task, info_keywords = self._apply_overrides(
                validate_model(RunConfig, fields), "env_wrapper"
            )
            keywords_by_task[task] = info_keywords
        return [
            self._create_function_target(function, task, info_keywords)
            for task, info_keywords in keywords_by_task.items()
        ]

    def check_run_spaces(self, target: EvaluationTarget) -> None:
        """Raise `InputError` if `target` is a run's model that no longer matches its task."""
        if not (target.run and target.model_file):
            return
        parameters = load_run_policy(target.run, target.model_file).model
        if not has_matching_spaces(parameters, self.env_checker.check(target.task).spaces):
            raise InputError(
                f"the spaces of {target.task.env} have changed since {target.run.path} was trained"
            )

    def _create_function_target(
        self, function: Any, task: Task, info_keywords: tuple[str, ...]
    ) -> EvaluationTarget:
        policy = CustomPolicy(function, self.env_checker.check(task).spaces)
        identity = {"run": policy.name, "variant": policy.name, "algo": None, "env": task.env}
        identity |= {"preset": None, "seed": None, "model": "function"}
        return EvaluationTarget(
            policy.name, identity, task, info_keywords, lambda _: policy, is_function=True
        )

    def _select_models(self, run: Run) -> list[tuple[str, int | None]]:
        """Return each selected model's file name and, with `--load-checkpoint`, its step."""
        if self.checkpoint is None:
            return [(BEST if self.load_best else FINAL, None)]
        if isinstance(self.checkpoint, int):
            step = find_snapshot(run, self.checkpoint)
            return [(get_snapshot_filename(step), step)]
        steps = list_snapshot_steps(run)
        models: list[tuple[str, int | None]] = [
            (get_snapshot_filename(step), step) for step in steps
        ]
        if run.finished and run.summary.timesteps not in steps:
            models.append((FINAL, run.summary.timesteps))
        return models

    def _load_zip_file(self, path: Path) -> EvaluationTarget:
        """Load an SB3 model with its recorded task, or else with the registered environment."""
        if self.load_best or self.checkpoint is not None:
            raise InputError(f"--load-best and --load-checkpoint take a run directory, got {path}")
        if not self.trust:
            raise InputError(
                f"loading {path} unpickles it, which can run arbitrary code."
                " If you trust the file, pass --trust"
            )
        model = load_external_model(path, self.vec_normalize)
        env_id = self.env or model.env or DEFAULT_ENV
        fields = {"algo": SB3_PPO, "env": env_id, "preset": path.stem, "settings": model.settings}
        task, info_keywords = self._apply_overrides(validate_model(RunConfig, fields))
        source_space = self.env_checker.check(task).spaces.source_space
        with task.make() as env:
            try:
                _check_external_spaces(model, env)
            except ValueError as error:
                raise InputError(
                    f"{path} does not match {env_id}. {error}. Pass the model's environment as"
                    " --env, registered with any wrappers that changed its spaces in training"
                ) from None
        identity = {"run": str(path), "variant": path.stem, "algo": model.algo}
        identity |= {"env": env_id, "preset": None, "seed": None, "model": "final"}

        def create_policy(seed: int) -> Policy:
            policy = ExternalSb3Policy(model, seed)
            if source_space is None or is_flat_box(model.policy.observation_space):
                return policy
            return UnflatteningPolicy(policy, source_space)

        return EvaluationTarget(get_short_name(path), identity, task, info_keywords, create_policy)

    def _apply_overrides(self, config: RunConfig, *extra_keys: str) -> tuple[Task, tuple[str, ...]]:
        """Return the task and the `info_keywords` of `config`, with `--hyperparams` applied."""
        allowed_keys = (*TASK_KEYS, "info_keywords", *extra_keys)
        for key in self.overrides:
            if key not in allowed_keys:
                raise InputError(
                    f"--hyperparams can change only {', '.join(allowed_keys)} in an evaluation,"
                    f" not {key!r}"
                )
        import_env_for_evaluation(config.env)
        config = config.with_settings(self.overrides)
        task = Task.from_config(config)
        return task._replace(max_episode_steps=task.time_limit), config.settings.info_keywords


def _check_external_spaces(model: ExternalModel, env: Env) -> None:
    """Raise `ValueError` unless `model` takes the observations of `env`, flattened or not."""
    model_space = model.policy.observation_space
    env_source = get_source_space(env.observation_space)
    if env_source is None or is_flat_box(model_space):
        model.check_spaces(env)
    elif (model_space, model.policy.action_space) != (env_source, env.action_space):
        raise ValueError(
            f"Its spaces are {model_space} and {model.policy.action_space}, not {env_source} and"
            f" {env.action_space}"
        )
    model_source = get_source_space(model_space)
    if model_source is not None and env_source is not None:
        model_order, env_order = describe_inputs(model_source), describe_inputs(env_source)
        if model_order != env_order:
            raise ValueError(f"Its input order is {model_order}, not {env_order}")


def parse_checkpoint(value: int | str | None) -> int | str | None:
    """Parse `--load-checkpoint`. A step may have thousands separators, as in the tables.

    >>> parse_checkpoint("20,480"), parse_checkpoint("all")
    (20480, 'all')
    """
    if value is None or value == ALL_SNAPSHOTS:
        return value
    try:
        return TypeAdapter(Count).validate_python(str(value).replace(",", ""))
    except ValueError:
        raise InputError(
            f"--load-checkpoint takes a step or {ALL_SNAPSHOTS}, got {value!r:.40}"
        ) from None
