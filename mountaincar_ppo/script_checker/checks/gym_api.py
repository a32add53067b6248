"""The `api` check, which reports a mismatch of Gym APIs that profiling has detected."""

from mountaincar_ppo.script_checker.profiling import ScriptProfile
from mountaincar_ppo.script_checker.results import Check, CheckResult
from mountaincar_ppo.script_checker.trace import NEW_API


def has_api_mismatch(profile: ScriptProfile) -> bool:
    """Return whether no version of the imported package has the API that the script expects."""
    if profile.trace.imports_gym:
        return profile.runner.options.api.is_mixed
    return profile.runner.options.api != NEW_API


def report_api_mismatch(profile: ScriptProfile) -> CheckResult:
    api = profile.runner.options.api
    reset = "only the observation (old Gym)"
    if api.reset_returns_info:
        reset = "(observation, info) (Gymnasium)"
    step = "five values (Gymnasium)" if api.step_returns_five else "four values (old Gym)"
    evidence = f"The script expects {reset} from `reset`, and {step} from `step`."
    return CheckResult(
        "fail", evidence if api.is_mixed else f"{evidence} But it imports Gymnasium."
    )


GYM_API = Check(
    "api",
    report_api_mismatch,
    why="The script cannot run as written. The other checks gave it the API that it expects.",
    fix="Write `observation, info = env.reset()` and `observation, reward, terminated, truncated,"
    " info = env.step(action)`, with `import gymnasium as gym`.",
)
