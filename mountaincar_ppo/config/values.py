"""The value types of settings, with their validation and formatting."""

import json
import math
import re
import sys
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from mountaincar_ppo.config.yaml_io import YAML11_BOOLEAN
from mountaincar_ppo.errors import InputError

# The prefix of a callback passed as a Python object. A run directory stores only its class name.
OBJECT_PREFIX = "object:"


class HashableDict(dict[str, Any]):
    """A dict that can be a field of a frozen model, which must be hashable."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def is_callback_object(callback: object) -> bool:
    """Return whether an item of the `callback` setting refers to a Python object."""
    return isinstance(callback, str) and callback.startswith(OBJECT_PREFIX)


def format_value(value: object) -> str:
    """Format a setting's value in the syntax of `--hyperparams`.

    >>> format_value([{"mine.Energy": {"weight": 1e-5, "on": True}}, 2.0, None])
    '[{mine.Energy: {weight: 1e-05,on: true}},2,null]'
    """
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        pairs = [f"{_escape_unprintable(key)}: {format_value(item)}" for key, item in value.items()]
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, str):
        return f'"{value}"' if YAML11_BOOLEAN.fullmatch(value) else _escape_unprintable(value)
    return json.dumps(value).removesuffix(".0")


def _escape_unprintable(text: str) -> str:
    return text if text.isprintable() else json.dumps(text)


def sort_unique_values(values: Iterable[Any]) -> list[Any]:
    """Return the distinct values of one setting, sorted."""
    distinct = {format_value(value): value for value in values}
    return sorted(distinct.values(), key=_get_sort_key)


def _get_sort_key(value: Any) -> tuple[int, Any]:
    """Return a key that sorts numbers, then linear schedules, layer sizes and other values."""
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, str) and value.startswith("lin_"):
        return 1, float(value.removeprefix("lin_"))
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return 2, value
    return 3, format_value(value)


class Schedule(NamedTuple):
    """A constant, written `3e-4`, or a linear schedule from `start` to 0, written `lin_3e-4`."""

    start: float
    is_linear: bool = False

    def get_value(self, fraction_done: float) -> float:
        """Return the value after the fraction `fraction_done` of `n_timesteps`."""
        # The last rollout may exceed `n_timesteps`, so `fraction_done` may exceed 1.
        return self.start * max(0.0, 1 - fraction_done) if self.is_linear else self.start

    @classmethod
    def parse(cls, value: object) -> Self:
        """Parse a positive number, with or without the prefix `lin_`."""
        text = str(value)
        try:
            start = float(text.removeprefix("lin_"))
        except ValueError:
            start = math.nan
        if not 0 < start < math.inf:
            raise ValueError(
                "should be a positive number such as 3e-4, or lin_3e-4 for a linear schedule"
            )
        return cls(start, is_linear=text.startswith("lin_"))

    def serialize(self) -> float | str:
        """Return the value in the form that `parse` reads."""
        return f"lin_{self.start}" if self.is_linear else self.start


def _reject_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _parse_number(value: object) -> object:
    """Convert a string such as "1e5" to a float, and reject a bool."""
    if isinstance(value, str):
        return TypeAdapter(float).validate_python(value)
    return _reject_bool(value)


def _parse_normalize(value: object) -> object:
    if value in ("obs", "reward"):
        return value
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("should be true, false, obs or reward") from None


Number = Annotated[float, BeforeValidator(_reject_bool)]
Integer = Annotated[int, BeforeValidator(_parse_number)]
Count = Annotated[Integer, Field(ge=1, le=10**12)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
ScheduleField = Annotated[
    Schedule, PlainValidator(Schedule.parse), PlainSerializer(Schedule.serialize)
]
Layers = Annotated[tuple[Count, ...], Field(min_length=1, max_length=16)]


class SeparateLayers(BaseModel, frozen=True, extra="forbid"):
    """The hidden layer sizes of the actor (`pi`) and the critic (`vf`), if they differ."""

    pi: Layers
    vf: Layers


def _parse_net_arch(value: object) -> object:
    if not isinstance(value, dict | SeparateLayers):
        return _LAYERS_ADAPTER.validate_python(value)
    layers = SeparateLayers.model_validate(value)
    return layers.pi if layers.pi == layers.vf else layers


def get_import_path(definition: Any) -> str:
    """Return `module.Name` for a class or a function that was given from Python.

    >>> get_import_path(json.JSONEncoder)
    'json.encoder.JSONEncoder'

    :raises InputError: If it is not defined at the top level of a module, script or notebook.
    """
    module, name = getattr(definition, "__module__", ""), getattr(definition, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not definition:
        raise InputError(
            "expected a class or a function from the top level of a module, script or notebook,"
            f" got {definition!r:.80}"
        )
    return f"{module}.{name}"


def _parse_class_specs(value: object) -> tuple[object, ...]:
    """Parse RL Zoo's class syntax: a name, `{name: kwargs}`, or a list of those."""
    if value is None:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    specs: list[object] = []
    for item in items:
        if isinstance(item, str) or callable(item):
            item = {item: None}
        if not isinstance(item, dict):
            raise ValueError(
                "should be module.Class, or {module.Class: {argument: value}}, or a list"
            )
        for key, kwargs in item.items():
            name = get_import_path(key) if callable(key) else key
            if not re.fullmatch(rf"({OBJECT_PREFIX})?\w+([.:]\w+)+", str(name)):
                raise ValueError(f"{name!r:.60} should be a name such as my_module.MyClass")
            if kwargs:
                specs.append(HashableDict({name: _ARGUMENTS_ADAPTER.validate_python(kwargs)}))
            else:
                specs.append(name)
    return tuple(specs)


def _parse_keywords(value: object) -> object:
    """Parse one keyword or a list of keywords, and drop duplicates."""
    if value is None:
        return ()
    items = value if isinstance(value, list | tuple) else [value]
    for keyword in items:
        if not (isinstance(keyword, str) and keyword.isprintable() and 0 < len(keyword) <= 100):
            raise ValueError("should be keys of `info`, each of 1 to 100 printable characters")
    return tuple(dict.fromkeys(items))


def _parse_activation_fn(value: object) -> object:
    return value.removeprefix("nn.").lower() if isinstance(value, str) else value


Architecture = Annotated[Layers | SeparateLayers, BeforeValidator(_parse_net_arch)]
Activation = Annotated[Literal["tanh", "relu"], BeforeValidator(_parse_activation_fn)]
ClassSpecs = Annotated[tuple[Any, ...], PlainValidator(_parse_class_specs), PlainSerializer(list)]
ImportPath = Annotated[str, Field(pattern=r"^\w+([.:]\w+)+$")]
Keywords = Annotated[tuple[str, ...], BeforeValidator(_parse_keywords), Field(max_length=100)]
Normalize = Annotated[bool | Literal["obs", "reward"], BeforeValidator(_parse_normalize)]
Arguments = Annotated[dict[str, JsonValue], AfterValidator(HashableDict)]
_LAYERS_ADAPTER: TypeAdapter[Layers] = TypeAdapter(Layers)
_ARGUMENTS_ADAPTER: TypeAdapter[Arguments] = TypeAdapter(Arguments)
