from mountaincar_ppo.script_checker.trace import OLD_API
from tests.script_checker.helpers import detect_and_run


def test_gym_substitute_implements_old_api(script):
    options, trace = detect_and_run(
        script("""
        import copy, gym, numpy as np
        from gym.spaces import Discrete
        from gym.wrappers.time_limit import TimeLimit
        gym.logger.set_level(40)

        class Doubled(gym.ObservationWrapper):
            def observation(self, observation):
                return 2 * observation

        env = gym.make("CartPole-v0")
        assert type(env.action_space) is Discrete and env.reward_range[0] == -np.inf
        assert env._max_episode_steps == 200
        env._max_episode_steps = 2
        doubled = Doubled(env)
        doubled.seed(3)
        assert doubled.reset().shape == (4,) and doubled.gravity == 9.8
        assert doubled.step(0)[2:] == (False, {})
        assert doubled.step(0)[2:] == (True, {"TimeLimit.truncated": True})
        assert env.render(mode="rgb_array").ndim == 3
        for unlimited_env in (env.unwrapped, env.env, copy.deepcopy(env).env):
            assert unlimited_env.step(1)[2] is False

        def make_env():
            return gym.wrappers.RecordEpisodeStatistics(TimeLimit(gym.make("CartPole-v1"), 1))

        envs = gym.vector.AsyncVectorEnv([make_env] * 2)
        assert envs.reset().shape == (2, 4)
        envs.step_async([0, 1])
        observations, _, dones, infos = envs.step_wait()
        assert dones.all() and infos[1]["TimeLimit.truncated"] and infos[1]["episode"]["l"] == 1
        assert (infos[1]["terminal_observation"] != observations[1]).any()
        """)
    )
    assert (options.api, trace.actions) == (OLD_API, [-1, -1, 1, 1, 1, -1, 1])


def test_custom_old_api_env_is_hooked(script):
    _, trace = detect_and_run(
        script("""
        import gym
        class Custom(gym.Env):
            action_space = observation_space = gym.spaces.Box(-2.0, 2.0, (1,))
            def reset(self):
                return self.observation_space.sample()
            def step(self, action):
                return self.reset(), 0.0, False, {}
        gym.envs.registration.register("Custom-v0", entry_point=Custom, max_episode_steps=1)
        env = gym.make("Custom-v0")
        env.reset()
        _, _, done, _ = env.step([1.0])
        assert done
        """)
    )
    assert trace.actions == [0.5]


def test_gym_submodules_provide_old_api_classes(script):
    options, trace = detect_and_run(
        script("""
        import gym
        from gym.envs.classic_control.pendulum import PendulumEnv
        from gym.utils.seeding import np_random
        from gym.vector.sync_vector_env import SyncVectorEnv
        from gym.vector.utils.spaces import batch_space
        from gym.wrappers.clip_action import ClipAction
        from gym.wrappers.frame_stack import FrameStack
        from gym.wrappers.monitoring.video_recorder import VideoRecorder
        from gym.wrappers.normalize import RunningMeanStd
        from gym.wrappers.transform_observation import TransformObservation

        def make_env():
            env = gym.wrappers.rescale_action.RescaleAction(gym.make("Pendulum-v1"), -1.0, 1.0)
            VideoRecorder(env, "video.mp4").capture_frame()
            return FrameStack(TransformObservation(ClipAction(env), abs), 2)

        envs = SyncVectorEnv([make_env])
        assert envs.reset().shape == (1, 2, 3)
        observations, _, _, _ = envs.step([[5.0]])
        assert (observations >= 0).all()
        """)
    )
    assert (options.api, trace.action_magnitudes) == (OLD_API, [1.0])
