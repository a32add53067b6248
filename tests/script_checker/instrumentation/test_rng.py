import textwrap
from dataclasses import replace

from tests.script_checker.helpers import (
    MAKE_ENV,
    SHORT_RUN,
    create_profile,
    run_script,
)


def test_run_seed_controls_every_generator(script):
    path = script(
        MAKE_ENV
        + textwrap.dedent("""
        import random, torch
        np.random.seed(42)
        samples = random.random(), np.random.rand(), np.random.default_rng().random()
        for sample in (*samples, torch.rand(1).item(), *env.action_space.sample()):
            env.step([sample])
        """)
    )
    configs = [replace(SHORT_RUN, seed=seed) for seed in (1, 1, 2)]
    first, repeated, other = (run_script(path, config=config).actions for config in configs)
    assert first == repeated
    assert all(left != right for left, right in zip(first, other, strict=True))


def test_clock_and_system_seeds_are_replaced(script):
    path = script("""
        import os, random, time, gymnasium as gym, numpy as np, torch
        env = gym.make("Pendulum-v1")
        env.reset()
        torch.manual_seed(int.from_bytes(os.urandom(4)))
        np.random.seed(time.time_ns() % 2**32)
        generators = np.random.RandomState(), np.random.default_rng(os.getpid()), random.Random()
        for generator in (np.random, *generators, random.SystemRandom()):
            env.step([generator.random() + torch.rand(1).item()])
        """)
    profile = create_profile(path)
    assert "same seeds" not in profile.inconclusive_reason
    assert profile.runner.options.replace_seeds


def test_expected_action_uses_sampling_probabilities(script):
    trace = run_script(
        script("""
        import random, gymnasium as gym, numpy as np, torch
        env, probabilities = gym.make("MountainCar-v0"), [0.25, 0.25, 0.5]
        env.reset()
        env.step(torch.distributions.Categorical(torch.tensor(probabilities)).sample())
        env.step(torch.tensor(probabilities).multinomial(1))
        env.step(np.random.choice(3, p=probabilities))
        env.step(np.random.default_rng().choice(3, p=probabilities))
        env.step(random.choices(range(3), weights=[1, 1, 2])[0])
        env.step(0)
        """)
    )
    assert (trace.expected_actions, trace.n_steps_without_probabilities) == ([0.25] * 5 + [-1], 1)
