"""Flattening and serialization of observation spaces, and the rejection of unsupported spaces."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array

from mountaincar_ppo import InputError
from mountaincar_ppo.envs.env_checker import check_env
from mountaincar_ppo.envs.observations import (
    decode_space,
    describe_inputs,
    encode_space,
    flatten_single_or_batch,
    unflatten_batch,
)
from mountaincar_ppo.envs.registration import resolve_env_id
from mountaincar_ppo.envs.task import Task

IMAGE = Box(0, 255, (8, 8, 3), np.uint8)
VECTOR = Box(-1, 1, (2,))
UNSORTED_DICT = Dict([("z", Discrete(3, start=-1)), ("a", Box(-np.inf, np.inf, (1,)))])
SPACES = [
    Discrete(4, dtype=np.int32),
    Box(0, 9, (2, 3), np.int16),
    Box(0, 1, (), np.float64),
    MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -2]]),
    MultiBinary((2, 2)),
    Tuple([Discrete(32), Discrete(11), Discrete(2)]),
    UNSORTED_DICT,
    Dict({1: Tuple([UNSORTED_DICT, MultiBinary(3)]), "mask": Box(0, 1, (2,), bool)}),
]


class SampleEnv(gym.Env):
    def __init__(self, observation_space=VECTOR, action_space=VECTOR):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0, False, False, {}


def check_spaces(env_wrapper=(), **spaces):
    return check_env(Task(resolve_env_id(SampleEnv), 0, 5, spaces, env_wrapper))


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_space_survives_env_check_and_serialization(space):
    spaces = check_spaces(observation_space=space).spaces
    assert spaces.n_observations == gym.spaces.flatdim(space)
    decoded = decode_space(encode_space(spaces.source_space))
    assert decoded == space
    assert describe_inputs(decoded) == describe_inputs(space)


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_single_and_batched_observations_match_gymnasium(space, batch_size):
    space.seed(batch_size)
    samples = [space.sample() for _ in range(batch_size)]
    expected = np.array([gym.spaces.flatten(space, sample) for sample in samples])
    batch = concatenate(space, samples, create_empty_array(space, batch_size))
    for observation, result in [(samples[0], expected[0]), (samples, expected), (batch, expected)]:
        np.testing.assert_array_equal(
            flatten_single_or_batch(space, observation), result, strict=True
        )
    np.testing.assert_equal(unflatten_batch(space, expected), batch)


def test_key_order_of_observation_is_ignored():
    flat = flatten_single_or_batch(UNSORTED_DICT, {"a": 7.5, "z": 1})
    assert flat.tolist() == [0, 0, 1, 7.5]


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"a": [0]}, r"a dict with the keys \['z', 'a'\]"),
        ([0, 0, 1, 7.5], "a dict with the keys"),
        ({"a": [0], "z": -2}, r"observation\['z'\] must be in Discrete\(3, start=-1\), got -2"),
        ({"a": [0], "z": 0.5}, "dtype int64, got 0.5"),
        ({"a": [0, 1], "z": 0}, r"observation\['a'\] must be of shape \(1,\)"),
        ({"a": [[0], [1]], "z": [0]}, "nor a batch"),
        ({"a": "text", "z": 0}, "must be numeric"),
    ],
)
def test_invalid_observation_error_names_member(observation, message):
    with pytest.raises(ValueError, match=message):
        flatten_single_or_batch(UNSORTED_DICT, observation)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observation_space": IMAGE}, "images are not supported"),
        ({"observation_space": IMAGE, "env_wrapper": ("gymnasium.Wrapper",)}, "is an image"),
        ({"observation_space": Dict(camera=IMAGE, state=VECTOR)}, r"\['camera'\] is an image"),
        ({"observation_space": Tuple([VECTOR, Text(5)])}, r"\[1\] is a Text space"),
        ({"observation_space": Sequence(VECTOR)}, "is a Sequence space"),
        ({"observation_space": Dict({(0, 1): VECTOR})}, "must be strings or integers"),
        ({"observation_space": Discrete(10**9)}, "flattens to 1,000,000,000 values"),
        ({"action_space": Discrete(3, start=-1)}, "start=-1 is not supported"),
        ({"action_space": MultiDiscrete([2, 2], start=[0, 1])}, r"start=\[0 1\] is not supported"),
        ({"action_space": MultiBinary((2, 2))}, "one-dimensional"),
        ({"action_space": Dict(force=VECTOR)}, "only Discrete and"),
    ],
)
def test_unsupported_space_is_rejected_by_name(arguments, message):
    with pytest.raises(InputError, match=message):
        check_spaces(**arguments)
