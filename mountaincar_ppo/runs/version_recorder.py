"""Importing the user's code for a run, and keeping its code_version.json up to date."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from mountaincar_ppo.config.values import is_callback_object
from mountaincar_ppo.envs.caller_context import Definitions
from mountaincar_ppo.envs.file_tracking import FileTracker
from mountaincar_ppo.envs.import_utils import import_object, iter_class_specs, require_registered
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.runs.code_version import CODE_VERSION, Checksums, CodeVersion
from mountaincar_ppo.runs.run import CHECKPOINT, Run
from wrappers.types import Env

TRAINING_OUTPUTS = "training_outputs"


class VersionRecorder(ExitStack):
    """A context manager that tracks the files that a run reads, and saves their checksums.

    :param run: The run, which must be locked.
    :param trainer_checksums: The checksums of the trainer, as this process imported it.
    :param definitions: The definitions from the calling script or notebook.
    :param wrappers_modify_env: Whether the wrappers are part of the task.
    """

    def __init__(
        self,
        run: Run,
        trainer_checksums: Checksums,
        definitions: Definitions,
        wrappers_modify_env: bool,
    ) -> None:
        super().__init__()
        self._run = run
        self._task = Task.from_config(run.config)
        self._trainer_checksums = trainer_checksums
        self._definitions = definitions
        self._wrappers_modify_env = wrappers_modify_env
        self._previous = run.code_version if (run.path / CHECKPOINT).exists() else None
        self._saved: CodeVersion | None = None
        self._tracker = FileTracker(run.path)

    def __enter__(self) -> Self:
        settings = self._run.config.settings
        if self._task.is_custom or self._run.config.class_specs or settings.env_kwargs:
            self.enter_context(self._tracker)
        return self

    def import_custom_code(self) -> None:
        """Import the environment, and then the wrappers and callbacks.

        In this order, a module that both use counts as the environment's.
        """
        tracker = self._tracker
        tracker.add_package(self._task.env)
        self._definitions.load()
        require_registered(self._task.env)
        spec = self._task.spec
        if not self._task.is_builtin_env:
            entry_point = spec.entry_point
            if isinstance(entry_point, str):
                tracker.add_package(entry_point)
                entry_point = import_object(entry_point)
            self._add_module(entry_point)
        self._add_named_files({**spec.kwargs, **self._task.env_kwargs})

        tracker.is_env_code = False
        for name, kwargs in iter_class_specs(self._run.config.class_specs, Path()):
            if not is_callback_object(name):
                tracker.add_package(name)
                self._add_module(import_object(name))
                self._add_named_files(kwargs)
        tracker.is_env_code = not self._task.is_builtin_env
        self.callback(self.save)

    def add_env(self, env: Env) -> None:
        """Record the model file of a MuJoCo environment, which native code opens."""
        if not self._task.is_builtin_env:
            self._add_named_files({"fullpath": getattr(env.unwrapped, "fullpath", None)})

    def protect_outputs(self) -> None:
        """From now on, copy a file that training wrote before another instance truncates it."""
        self._tracker.backup_directory = self._run.path / TRAINING_OUTPUTS

    def get_version(self) -> CodeVersion:
        """Return the version of all files read so far."""
        environment = self._tracker.get_checksums(is_env_file=True)
        if not self._task.is_builtin_env:
            environment |= self._definitions.env_checksums
        training = self._tracker.get_checksums(is_env_file=False)
        training |= self._definitions.training_checksums
        if self._wrappers_modify_env:
            environment |= training
        version = CodeVersion(
            environment=environment,
            training={**self._trainer_checksums, **training},
            wrappers_modify_env=self._wrappers_modify_env,
        )
        return version.continue_from(self._previous) if self._previous else version

    def save(self) -> None:
        """Write code_version.json, if the version has changed since the last call."""
        version = self.get_version()
        if version != self._saved:
            self._run.write(CODE_VERSION, version.model_dump_json(indent=2).encode())
            self._saved = version
        if self._previous and version.resumed_from != self._previous.resumed_from:
            self._run.add_note(
                "The run resumed with another version of the code, so it has a row of its own."
            )

    def _add_module(self, definition: Any) -> None:
        """Record the module of a class or function, in case it was imported before tracking."""
        module_name = getattr(definition, "__module__", "__main__")
        if module_name != "__main__":
            self._tracker.add_package(module_name)
            self._add_named_files({"file": getattr(import_object(module_name), "__file__", None)})

    def _add_named_files(self, kwargs: Mapping[str, Any]) -> None:
        """Record each argument that names a file, because native code may open it."""
        for value in kwargs.values():
            if isinstance(value, str | Path):
                self._tracker.add_file(value)
