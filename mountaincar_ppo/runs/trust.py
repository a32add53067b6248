"""The trust check: code that a run directory names is executed only with `--trust`."""

from pathlib import Path

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.values import format_value, is_callback_object
from mountaincar_ppo.errors import InputError

# Arguments count as code: an environment's may name a file to open, or a class to build.
POLICY_CODE_KEYS = ()  # The classes of a policy count for every operation.
EVALUATION_CODE_KEYS = ("env_kwargs", "env_wrapper")
TRAINING_CODE_KEYS = (*EVALUATION_CODE_KEYS, "callback")


def list_untrusted_imports(
    config: RunConfig, keys: tuple[str, ...], given_env: str | None = None
) -> list[str]:
    """List the entries of a stored config that would execute code.

    :param config: The stored config.
    :param keys: The settings that the operation uses.
    :param given_env: An environment id that the user has passed, and which is therefore trusted.
    :return: Each entry as `key:value`.
    """
    code = list(config.class_paths)
    if ":" in config.env and given_env != config.env:
        code.append(f"env:{config.env}")
    settings = config.settings.model_dump(mode="json", include=set(keys))
    if "callback" in settings:  # A callback object comes from the caller, not from the directory.
        settings["callback"] = [
            spec for spec in settings["callback"] if not is_callback_object(spec)
        ]
    return code + [f"{key}:{format_value(value)}" for key, value in settings.items() if value]


def require_trust(
    path: Path, config: RunConfig, keys: tuple[str, ...], trust: bool, given_env: str | None
) -> None:
    """Raise `InputError` if `trust` is false and the run in `path` has untrusted imports."""
    if not trust and (code := list_untrusted_imports(config, keys, given_env)):
        required_flags = "--trust"
        if code == [f"env:{config.env}"]:
            required_flags += ", or the same id with --env"
        raise InputError(
            f"{path} would run {' '.join(code)}. If you trust that, give {required_flags}"
        )
