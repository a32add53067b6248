from tests.script_checker.helpers import detect_and_run


def test_native_and_async_vector_envs_are_hooked(script):
    _, trace = detect_and_run(
        script("""
        import gymnasium as gym
        envs = gym.make_vec("CartPole-v1", 2)
        envs.reset()
        envs.step([0, 1])
        envs = gym.vector.AsyncVectorEnv([lambda: gym.make("CartPole-v1")])
        envs.reset_async()
        envs.reset_wait()
        envs.step_async([1])
        assert len(envs.step_wait()) == 5
        """)
    )
    assert trace.actions == [-1, 1, 1]
