"""Flattening of Dict, Tuple, discrete and multi-dimensional observations into vectors.

The order is that of `gymnasium.spaces.flatten`: a `Dict` follows its space's keys, whatever the
order of the observation's own keys, and a discrete value is one-hot encoded.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array
from wrappers.types import Env, ResetResult, StepResult, Wrapper

# The attribute of a flattened `Box` that holds the original space. It is an attribute, and not a
# subclass, so that SB3 saves it in a zip file that loads without this package.
SOURCE_SPACE = "source_space"
MAX_FLATTENED_SIZE = 1_000_000

type Space = gym.Space[Any]
type KeyPath = tuple[str | int, ...]


def is_flat_box(space: Space) -> bool:
    """Return whether `space` is a one-dimensional `Box`."""
    return isinstance(space, Box) and len(space.shape) == 1


def is_image_space(space: Space) -> bool:
    """Return whether `space` is a uint8 `Box` from 0 to 255 with two or more dimensions."""
    if not isinstance(space, Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def iter_leaf_spaces(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    """Yield the keys and the space of each member that is no Dict or Tuple, in flattened order."""
    if isinstance(space, Dict | Tuple) and len(space):
        members = space.items() if isinstance(space, Dict) else enumerate(space)
        for key, subspace in members:
            yield from iter_leaf_spaces(subspace, (*path, key))
    else:
        yield path, space


def _format_path(path: KeyPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def find_observation_space_error(space: Space) -> str | None:
    """Return the reason why `space` cannot be flattened, or None if it can."""
    for path, leaf in iter_leaf_spaces(space):
        name = _format_path(path)
        if not all(isinstance(key, str | int) for key in path):
            return f"the keys of {name} must be strings or integers"
        if is_image_space(leaf):
            return f"{name} is an image, and images are not supported"
        if not isinstance(leaf, Box | Discrete | MultiDiscrete | MultiBinary):
            return f"{name} is a {type(leaf).__name__} space, which is not supported"
    if not is_flat_box(space) and (size := gym.spaces.flatdim(space)) > MAX_FLATTENED_SIZE:
        return f"it flattens to {size:,} values, over the limit of {MAX_FLATTENED_SIZE:,}"
    return None


def describe_inputs(space: Space) -> list[str]:
    """Return the slice of a flattened observation that each member of `space` occupies.

    >>> describe_inputs(Dict({"speed": Box(0, 1, (2,)), "gear": Discrete(3)}))
    ["0:3 observation['gear'] (one-hot, 0 to 2)", "3:5 observation['speed']"]
    """
    descriptions = []
    start = 0
    for path, leaf in iter_leaf_spaces(space):
        stop = start + gym.spaces.flatdim(leaf)
        description = f"{start}:{stop} {_format_path(path)}"
        if isinstance(leaf, Discrete | MultiDiscrete):
            n_values = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
            last = leaf.start + n_values - 1
            description += f" (one-hot, {leaf.start.tolist()} to {last.tolist()})"
        elif len(leaf.shape or ()) > 1:
            description += f" (shape {leaf.shape}, row-major)"
        descriptions.append(description)
        start = stop
    return descriptions


def flatten_observation(space: Space, observation: Any) -> Array:
    """Flatten one observation, or raise `InputError` if it does not have the form of `space`."""
    return np.asarray(gym.spaces.flatten(space, _convert_value(space, observation, ())))


def flatten_single_or_batch(space: Space, observation: Any) -> Array:
    """Flatten one observation into a vector, or a batch into one row per observation.

    :param space: The space of one observation.
    :param observation: One observation, a list or array of them, or a vector environment's batch:
        a dict or tuple whose members have one row per observation.
    :return: The vector or the matrix.
    :raises ValueError: If `observation` is none of these.
    """
    try:
        return flatten_observation(space, observation)
    except InputError as error:
        single_error = error
    try:
        rows = observation
        if isinstance(observation, Mapping | tuple):
            rows = iterate(batch_space(space, 1), observation)
        return np.stack([flatten_observation(space, row) for row in rows])
    except (InputError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"observation is neither an element of {space!s:.200} ({single_error}) nor a batch of"
            f" them ({error})"
        ) from None


def unflatten_batch(space: Space, observations: Array) -> Any:
    """Convert flattened rows to the batch that a vector environment with `space` returns."""
    rows = [gym.spaces.unflatten(space, row) for row in observations]
    batch: Any = gym.vector.utils.create_empty_array(space, len(rows))
    return gym.vector.utils.concatenate(space, rows, batch)


def _convert_value(space: Space, value: Any, path: KeyPath) -> Any:
    """Validate `value`. Gymnasium's `flatten` would truncate a fraction or wrap an index around."""
    if _is_valid_without_conversion(space, value):
        return value
    if isinstance(space, Dict):
        if not (isinstance(value, Mapping) and value.keys() >= space.spaces.keys()):
            raise _create_value_error(path, f"a dict with the keys {list(space.spaces)}", value)
        return {key: _convert_value(space[key], value[key], (*path, key)) for key in space.spaces}
    if isinstance(space, Tuple):
        is_sequence = isinstance(value, tuple | list) or np.ndim(value) > 0
        if not is_sequence or len(value) != len(space):
            raise _create_value_error(path, f"a tuple of length {len(space)}", value)
        return tuple(
            _convert_value(space[index], item, (*path, index)) for index, item in enumerate(value)
        )
    return _convert_leaf(space, value, path)


def _is_valid_without_conversion(space: Any, value: Any) -> bool:
    """Recognize the two usual cases, for which `_convert_leaf` would take most of a step."""
    if isinstance(space, Discrete):
        return isinstance(value, int | np.integer) and 0 <= int(value) - int(space.start) < space.n
    if isinstance(space, Box) and isinstance(value, np.ndarray):
        return bool(value.dtype == space.dtype and value.shape == space.shape)
    return False


def _convert_leaf(space: Any, value: Any, path: KeyPath) -> Array:
    try:
        array = np.array(value, float, ndmin=int(space.shape == (1,)))
    except TypeError, ValueError:
        raise _create_value_error(path, "numeric", value) from None
    if array.shape != space.shape:
        raise _create_value_error(path, f"of shape {space.shape}", value)
    with np.errstate(invalid="ignore"):
        converted = array.astype(space.dtype)
    if space.dtype.kind != "f" and (converted != array).any():
        raise _create_value_error(path, f"representable in its dtype {space.dtype}", value)
    if not isinstance(space, Box) and not space.contains(converted):
        raise _create_value_error(path, f"in {space}", value)
    return converted


def _create_value_error(path: KeyPath, requirement: str, value: Any) -> InputError:
    return InputError(f"{_format_path(path)} must be {requirement}, got {value!r:.80}")


class _FlattenObservation(Wrapper):
    """Flattens observations into floats. SB3 would round normalized ones to an integer dtype."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        # The copy has none of the user's subclasses, which a zip file could not be loaded without.
        self._source_space = decode_space(encode_space(env.observation_space))
        flat_space: Any = gym.spaces.flatten_space(self._source_space)
        self._dtype = np.float64 if flat_space.dtype == np.float64 else np.float32
        low, high = flat_space.low.astype(self._dtype), flat_space.high.astype(self._dtype)
        self.observation_space = Box(low, high, dtype=self._dtype)
        setattr(self.observation_space, SOURCE_SPACE, self._source_space)

    def reset(self, **kwargs: Any) -> ResetResult:
        observation, info = self.env.reset(**kwargs)
        return self._flatten_observation(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._flatten_observation(observation), reward, terminated, truncated, info

    def _flatten_observation(self, observation: Any) -> Array:
        return flatten_observation(self._source_space, observation).astype(self._dtype)


def wrap_flatten_observation(env: Env) -> Env:
    """Wrap `env` so that it returns float vectors. `get_spaces` rejects a space left unchanged."""
    space = env.observation_space
    is_float_vector = is_flat_box(space) and space.dtype in (np.float32, np.float64)
    if is_float_vector or find_observation_space_error(space):
        return env
    return _FlattenObservation(env)


def get_source_space(space: Space) -> Space | None:
    """Return the space that was flattened into `space`, or None if none was."""
    return getattr(space, SOURCE_SPACE, None)


def encode_space(space: Space) -> Array:
    """Serialize an observation space as the bytes of a JSON document, for a model file."""
    return np.frombuffer(json.dumps(_to_document(space)).encode(), np.uint8)


def decode_space(encoded: Array) -> Space:
    """Return the space that `encode_space` serialized."""
    return _from_document(json.loads(encoded.tobytes()))


def _to_document(space: Any) -> list[Any]:
    match space:
        case Dict():
            return ["Dict", [[key, _to_document(subspace)] for key, subspace in space.items()]]
        case Tuple():
            return ["Tuple", [_to_document(subspace) for subspace in space]]
        case Discrete():
            return ["Discrete", int(space.n), int(space.start), np.dtype(space.dtype).name]
        case MultiDiscrete():
            dtype = np.dtype(space.dtype).name
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist(), dtype]
        case MultiBinary():
            return ["MultiBinary", np.asarray(space.n).tolist()]
    return ["Box", space.low.tolist(), space.high.tolist(), space.dtype.name]


def _from_document(document: Any) -> Space:
    match document:
        case ["Dict", members]:  # Unlike a mapping, a list of pairs is not sorted.
            return Dict([(key, _from_document(member)) for key, member in members])
        case ["Tuple", members]:
            return Tuple([_from_document(member) for member in members])
        case ["Discrete", n, start, dtype]:
            return Discrete(n, start=start, dtype=dtype)
        case ["MultiDiscrete", nvec, start, dtype]:
            return MultiDiscrete(nvec, start=start, dtype=dtype)
        case ["MultiBinary", n]:
            return MultiBinary(n)
        case ["Box", low, high, dtype]:
            return Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
    raise ValueError(f"invalid observation space {document!r:.80}")
