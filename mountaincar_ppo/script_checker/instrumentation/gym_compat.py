"""A substitute for the old `gym` package, built on Gymnasium. It shadows an installed `gym`."""

import math
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, ClassVar

import gymnasium
import numpy as np

from mountaincar_ppo.script_checker.instrumentation.vector_envs import SyncVectorEnvShim
from mountaincar_ppo.script_checker.trace import NEW_API, GymApiVersion

TRUNCATED_KEY = "TimeLimit.truncated"
COPIED_ATTRIBUTES = ("action_space", "observation_space", "metadata", "render_mode", "spec")
RENAMED_WRAPPERS = {
    "AutoResetWrapper": "Autoreset",
    "FrameStack": "FrameStackObservation",
    "GrayScaleObservation": "GrayscaleObservation",
}
# The public submodules of Gym 0.21 to 0.26 that Gymnasium lacks or has changed, by package.
SUBMODULES = {
    "gym.wrappers": """atari_preprocessing autoreset clip_action compatibility env_checker
        filter_observation flatten_observation frame_stack gray_scale_observation human_rendering
        monitor monitoring monitoring.video_recorder normalize order_enforcing pixel_observation
        record_episode_statistics record_video render_collection rescale_action resize_observation
        step_api_compatibility time_aware_observation time_limit transform_observation
        transform_reward vector_list_info""",
    "gym.vector": "async_vector_env sync_vector_env",
    "gym.vector.utils": "numpy_utils spaces",
}


class _Proxy(gymnasium.Env[Any, Any]):
    """An environment with the spaces and the other attributes of `_inner`."""

    _inner: Any

    def __init__(self, inner: Any) -> None:
        vars(self).update({name: getattr(inner, name) for name in COPIED_ATTRIBUTES}, _inner=inner)

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):  # `copy` looks these up before init.
            raise AttributeError(name)
        if isinstance(self._inner, gymnasium.Wrapper):
            return self._inner.get_wrapper_attr(name)
        return getattr(self._inner, name)

    def close(self) -> None:
        self._inner.close()


class Env(gymnasium.Env[Any, Any]):
    """Replaces `gym.Env`."""

    api: ClassVar[GymApiVersion] = NEW_API  # the version that the script expects
    reward_range = (-math.inf, math.inf)

    def seed(self, seed: int | None = None) -> list[int | None]:
        return [seed]


class Wrapper(Env):
    """Replaces `gym.Wrapper`, which forwards attribute access to `env`."""

    def __init__(self, env: Any, new_step_api: bool = False) -> None:
        self.env = env
        vars(self).update({name: getattr(env, name) for name in COPIED_ATTRIBUTES})

    def __getattr__(self, name: str) -> Any:
        if name == "env" or name.startswith("__"):  # `copy` looks these up before init.
            raise AttributeError(name)
        return getattr(self.env, name)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, **kwargs: Any) -> Any:
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def seed(self, seed: int | None = None) -> Any:
        return self.env.seed(seed)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self.env.render(*args, **kwargs)

    def close(self) -> None:
        self.env.close()


class ObservationWrapper(Wrapper):
    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        if self.api.reset_returns_info or kwargs.get("return_info"):
            return self.observation(result[0]), result[1]
        return self.observation(result)

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        return self.observation(observation), *rest


class RewardWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        observation, reward, *rest = self.env.step(action)
        return observation, self.reward(reward), *rest


class ActionWrapper(Wrapper):
    def step(self, action: Any) -> Any:
        return self.env.step(self.action(action))


class GymnasiumToGymAdapter(_Proxy, Env):
    """Gives a Gymnasium environment the API that the script expects."""

    _next_seed: int | None
    _returns_five: bool

    def __init__(self, inner: Any, new_step_api: bool = False) -> None:
        super().__init__(inner)
        vars(self).update(_next_seed=None, _returns_five=self.api.step_returns_five or new_step_api)

    def __setattr__(self, name: str, value: Any) -> None:
        """Forward assignments, such as `_max_episode_steps`, to the inner environment."""
        if name in vars(self):
            vars(self)[name] = value
        else:
            self._inner.set_wrapper_attr(name, value)

    @property
    def unwrapped(self) -> Any:
        return GymnasiumToGymAdapter(self._inner.unwrapped, self._returns_five)

    @property
    def env(self) -> Any:
        """The next inner environment, which scripts use to remove `TimeLimit`."""
        return GymnasiumToGymAdapter(self._inner.env, self._returns_five)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._next_seed = seed
        return [seed]

    def reset(self, *, seed: Any = None, options: Any = None, return_info: bool = False) -> Any:
        if seed is None:
            seed = self._next_seed
        self._next_seed = None
        observation, info = self._inner.reset(seed=seed, options=options)
        if self.api.reset_returns_info or return_info:
            return observation, info
        return observation

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._inner.step(action)
        if self._returns_five:
            return observation, reward, terminated, truncated, info
        if truncated:
            info = info | {TRUNCATED_KEY: not terminated}
        return observation, reward, terminated or truncated, info

    def render(self, mode: str = "human", **_: Any) -> Any:
        """Return a black frame if one is requested, since the output is discarded."""
        if "rgb_array" in (mode, self.render_mode):
            return np.zeros((64, 64, 3), np.uint8)
        return None


class GymToGymnasiumAdapter(_Proxy):
    """Gives Gymnasium's API to an environment that implements the script's API."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._inner.seed(seed)
        result = self._inner.reset()
        return result if Env.api.reset_returns_info else (result, {})

    def step(self, action: Any) -> Any:
        result = self._inner.step(action)
        if len(result) == 5:
            return result
        observation, reward, done, info = result
        truncated = done and info.get(TRUNCATED_KEY, False)
        return observation, reward, done and not truncated, truncated, info


class VectorEnv(SyncVectorEnvShim):
    """Replaces Gym's vector environments, which reset in the step that ends an episode."""

    is_vector_env = True

    def __init__(self, env_fns: Iterable[Callable[[], Any]], *_: Any, **__: Any) -> None:
        adapted_env_fns = [
            lambda env_fn=env_fn: GymToGymnasiumAdapter(env_fn()) for env_fn in env_fns
        ]
        super().__init__(adapted_env_fns, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)

    def seed(self, seeds: Any = None) -> None:
        super().reset(seed=seeds)

    def reset(self, *, seed: Any = None, options: Any = None, return_info: bool = False) -> Any:
        observations, info = super().reset(seed=seed, options=options)
        if Env.api.reset_returns_info or return_info:
            return observations, info
        return observations

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = super().step(actions)
        dones = terminated | truncated
        infos = [_extract_env_info(info, index) for index in range(self.num_envs)]
        if Env.api.step_returns_five:
            if dones.any():
                info["final_observation"] = info.pop("final_obs")
                info["_final_observation"] = dones
                info["final_info"] = np.array([env_info.get("final_info") for env_info in infos])
            return observations, rewards, terminated, truncated, info

        for index in np.flatnonzero(dones):
            last_info = infos[index]
            infos[index] = last_info["final_info"] | {
                "terminal_observation": last_info["final_obs"]
            }
            if truncated[index]:
                infos[index][TRUNCATED_KEY] = not terminated[index]
        return observations, rewards, dones, infos


class StubVideoRecorder:
    """Replaces Gym's `VideoRecorder`, and records nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.capture_frame = self.close = lambda: None


def _extract_env_info(info: dict[str, Any], index: int) -> dict[str, Any]:
    """Return the info of sub-environment `index`, using Gymnasium's `_key` masks."""
    env_info = {}
    for key, value in info.items():
        if f"_{key}" in info and info[f"_{key}"][index]:
            env_info[key] = (
                _extract_env_info(value, index) if isinstance(value, dict) else value[index]
            )
    return env_info


def install_gym_package(make_hooked_env: Callable[..., Any], api: GymApiVersion) -> None:
    """Register `gym` in `sys.modules`, with `api` as the API of its environments."""
    Env.api = api

    def make_env(*args: Any, new_step_api: bool = False, **kwargs: Any) -> GymnasiumToGymAdapter:
        return GymnasiumToGymAdapter(make_hooked_env(*args, **kwargs), new_step_api)

    def make_vector(id: str, num_envs: int = 1, asynchronous: bool = True, **kwargs: Any) -> Any:
        return VectorEnv([lambda: make_env(id, **kwargs)] * num_envs)

    for name, module in list(sys.modules.items()):
        if name.startswith("gymnasium."):
            sys.modules[name.replace("gymnasium", "gym", 1)] = module

    classes = (Env, Wrapper, ObservationWrapper, RewardWrapper, ActionWrapper)
    bases = {cls.__name__: cls for cls in classes}
    wrappers: dict[str, Any] = {
        name: _convert_wrapper(cls)
        for name, cls in vars(gymnasium.wrappers).items()
        if isinstance(cls, type)
    }
    wrappers |= {old_name: wrappers[name] for old_name, name in RENAMED_WRAPPERS.items()}
    wrappers["RunningMeanStd"] = gymnasium.wrappers.utils.RunningMeanStd
    wrappers["VideoRecorder"] = StubVideoRecorder
    wrappers["TransformObservation"] = _convert_wrapper(_transform_observation)
    wrappers["Monitor"] = wrappers["RecordVideo"] = lambda env, *_, **__: env
    vectors = {"SyncVectorEnv": VectorEnv, "AsyncVectorEnv": VectorEnv, "make": make_vector}

    version = "0.26.2" if api.step_returns_five else "0.21.0"
    registration = {"make": make_env, "register": _register_env}
    _register_module("", {"__version__": version, **registration, **bases})
    _register_module(".core", bases)
    _register_module(".envs", registration)
    _register_module(".envs.registration", registration)
    _register_module(".logger", {"set_level": lambda _: None, "ERROR": 40})
    _register_module(".vector", vectors)
    _register_module(".wrappers", wrappers)
    for package_name, names in SUBMODULES.items():
        package = sys.modules[package_name]  # It exports the contents of all its submodules.
        for name in names.split():
            sys.modules[f"{package_name}.{name}"] = package
            setattr(package, name.rpartition(".")[-1], package)


def _register_module(suffix: str, overrides: dict[str, Any]) -> None:
    """Register the module `gym<suffix>`, as Gymnasium's module with `overrides`."""
    original = sys.modules[f"gymnasium{suffix}"]
    name = f"gym{suffix}"
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = ModuleSpec(name, loader=None)
    module.__path__ = getattr(original, "__path__", [])
    vars(module).update(overrides, __getattr__=lambda missing: getattr(original, missing))
    parent, _, child_name = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child_name, module)


def _convert_wrapper(wrap: Callable[..., Any]) -> type:
    """Return a wrapper class with the script's API, implemented by Gymnasium's `wrap`."""

    class AdaptedWrapper(GymnasiumToGymAdapter):
        def __init__(self, env: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(wrap(GymToGymnasiumAdapter(env), *args, **kwargs))

    return AdaptedWrapper


def _transform_observation(env: Any, f: Callable[[Any], Any]) -> Any:
    return gymnasium.wrappers.TransformObservation(env, f, observation_space=None)


def _register_env(id: str, entry_point: Any, **kwargs: Any) -> None:
    def create_env(**env_kwargs: Any) -> GymToGymnasiumAdapter:
        creator = entry_point
        if isinstance(creator, str):
            creator = gymnasium.envs.registration.load_env_creator(creator)
        return GymToGymnasiumAdapter(creator(**env_kwargs))

    gymnasium.register(id, create_env, **kwargs)
