import pytest

from mountaincar_ppo.script_checker.instrumentation.env_hooks import resolve_env_id
from tests.helpers import MOUNTAIN_CAR
from tests.script_checker.helpers import run_script


def test_every_env_instance_is_hooked_and_headless(script):
    trace = run_script(
        script(f"""
        import copy, pickle, gymnasium as gym, matplotlib.pyplot as plt
        plt.plot([1]); plt.show()
        env = gym.make("{MOUNTAIN_CAR}", render_mode="human")
        env.reset(); env.render(); env.unwrapped.step([0.5])
        envs = gym.make_vec("{MOUNTAIN_CAR}", 2, "async")
        envs.reset(); envs.step([[0.25], [-0.25]])
        copy.deepcopy(envs.envs[0]).step([1.0])
        pickle.dumps(envs.envs[0])
        """)
    )
    assert (trace.actions, trace.requested_window) == ([0.5, 0.25, -0.25, 1.0], True)


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("CartPole-v0", "CartPole-v0"),
        ("LunarLander-v2", "LunarLander-v3"),
        ("Hopper-v2", "Hopper-v4"),
        ("Nothing-v1", "Nothing-v1"),
    ],
)
def test_resolve_env_id_returns_nearest_later_version(env_id, expected):
    assert resolve_env_id(env_id) == expected
