"""The exceptions that the commands print without a traceback, and their formatting."""

from collections.abc import Iterable
from difflib import get_close_matches
from traceback import walk_tb


class InputError(ValueError):
    """A setting, argument or file is invalid. The commands exit with status 2."""


class TrainingError(RuntimeError):
    """A run failed. The commands exit with status 1."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Create an error for an unknown name, which suggests the closest match or lists the choices.

    :param kind: What the name refers to, such as "setting".
    :param name: The unknown name.
    :param known: The valid names.
    :return: The error, for the caller to raise.
    """
    choices = {choice.lower(): choice for choice in known}
    matches = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.7)
    if matches:
        return InputError(f"unknown {kind} {name!r}; did you mean {choices[matches[0]]!r}?")
    return InputError(f"unknown {kind} {name!r}; choose from {', '.join(choices.values()):.900}")


def format_error(error: BaseException) -> str:
    """Format an exception as a short message.

    :param error: The exception.
    :return: The message, which names the custom environment, wrapper or callback that raised it.
    """
    if isinstance(error, InputError | TrainingError):
        return str(error)
    message = f"{type(error).__name__}: {error}"
    for frame, _ in reversed(list(walk_tb(error.__traceback__))):
        cls = type(frame.f_locals.get("self"))
        base_names = {base.__name__ for base in cls.__mro__}
        if base_names & {"Env", "BaseCallback"}:
            package = cls.__module__.partition(".")[0]
            if package in ("mountaincar_ppo", "wrappers", "callbacks"):
                return message
            return f"{message} (in {cls.__name__}.{frame.f_code.co_name})"
    return message
