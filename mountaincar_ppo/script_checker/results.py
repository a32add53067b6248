"""The definition and result of a check, the result of `check_script`, and its progress callback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mountaincar_ppo.reports.script_results import FinalWindowSummary
from mountaincar_ppo.script_checker.profiling import ScriptProfile
from mountaincar_ppo.script_checker.runner import ScriptError
from mountaincar_ppo.training.executor import Progress


class CheckResult(NamedTuple):
    status: Literal["pass", "fail", "unknown", "n/a"]
    evidence: str


NEEDS_TORCH = CheckResult("unknown", "The script computed no gradient with torch, as required.")


def skip_check(reason: str) -> CheckResult:
    return CheckResult("n/a", f"Not applicable: {reason}.")


@dataclass(frozen=True)
class Check:
    """A test for one kind of bug. `why` and `fix` are displayed when it fails."""

    name: str
    function: Callable[[ScriptProfile], CheckResult]
    why: str
    fix: str

    def run(self, profile: ScriptProfile) -> CheckResult:
        """Return the result of `function`, or `unknown` if the script fails on a probe."""
        try:
            return self.function(profile)
        except ScriptError as error:
            return CheckResult("unknown", f"On this probe, the script {error}")


@dataclass
class ScriptResult:
    """The result of `check_script`. The field names are the keys of `--json`."""

    script: str
    env: str
    checks: dict[str, str] = field(default_factory=dict)  # status, by check name
    evidence: dict[str, str] = field(default_factory=dict)  # by check name
    remarks: list[str] = field(default_factory=list)  # warnings
    runs: list[Path] = field(default_factory=list)  # the script's run directories
    failures: list[str] = field(default_factory=list)  # errors of those runs
    learned: bool | None = None  # None if untested or undetermined
    diagnosis: str = ""
    late_episodes: list[FinalWindowSummary] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serializable values."""
        late_episodes = [row.to_dict() for row in self.late_episodes]
        return vars(self) | {"runs": [*map(str, self.runs)], "late_episodes": late_episodes}


class ScriptProgress(Progress):
    """Receives the progress of `check_script`, and ignores it unless subclassed."""

    def on_stage_start(self, title: str) -> None:
        """Handle the start of profiling, of a check, or of training."""

    def on_steps(self, n_steps: int) -> None:
        """Handle a new total step count of the script's runs."""

    def on_check_end(self, check: Check, result: CheckResult) -> None:
        """Handle the result of a check."""
