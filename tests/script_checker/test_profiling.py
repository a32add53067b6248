import pytest

from mountaincar_ppo import check_script
from mountaincar_ppo.script_checker.runner import ScriptError
from mountaincar_ppo.script_checker.trace import NEW_API, OLD_API, GymApiVersion
from tests.script_checker.helpers import detect_and_run


def create_source(package, reset, step):
    return f"""
    import {package} as gym
    env = gym.make("Pendulum-v0")
    {reset} = env.reset()
    observation[2] + 1
    {step} = env.step([1.0])
    """


@pytest.mark.parametrize(
    ("package", "reset", "step", "api", "evidence"),
    [
        ("gym", "observation", "_, _, _, _", OLD_API, None),
        ("gym", "observation, _", "_, _, _, _, _", NEW_API, None),
        ("gym", "observation", "_, _, _, _, _", GymApiVersion(False, True), "only the observation"),
        ("gymnasium", "observation", "_, _, _, _", OLD_API, "But it imports Gymnasium"),
    ],
)
@pytest.mark.usefixtures("without_checks")
def test_gym_api_is_detected_and_mismatch_fails(script, package, reset, step, api, evidence):
    result = check_script(script(create_source(package, reset, step)), checks_only=True, jobs=1)
    assert "Pendulum-v1 replaced Pendulum-v0" in " ".join(result.remarks)
    if evidence:
        assert result.checks == {"api": "fail"}
        assert evidence in result.evidence["api"]
    else:
        assert not result.checks
        assert ("five" if api.step_returns_five else "four") in result.remarks[0]


def test_script_error_takes_precedence_over_api_errors(script):
    with pytest.raises(ScriptError, match="ZeroDivisionError"):
        detect_and_run(script(create_source("gym", "observation", "_, _, _, _") + "1 / 0"))


def test_gpu_script_runs_on_cpu(script):
    options, trace = detect_and_run(
        script("""
        import gymnasium as gym, torch
        env = gym.make("Pendulum-v1")
        env.reset()
        net = torch.nn.Identity().to("cuda:0").cuda()
        action = torch.ones(1, device="cuda") * torch.ones(1).cuda().to(torch.device("cuda", 1))
        env.step(net(action).cpu().numpy())
        """)
    )
    assert (options.force_cpu, trace.actions) == (True, [0.5])


def test_gym_api_is_detected_in_training_thread(script):
    options, _ = detect_and_run(
        script("""
        import gym, threading
        def train():
            env = gym.make("CartPole-v1")
            env.reset()
            _, _, _, _ = env.step(0)
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        """)
    )
    assert options.api == OLD_API
