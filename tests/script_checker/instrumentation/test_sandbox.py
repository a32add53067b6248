import re
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest

from mountaincar_ppo import check_script
from mountaincar_ppo.processes import get_start_method
from mountaincar_ppo.script_checker import runner
from mountaincar_ppo.script_checker.instrumentation import sandbox
from mountaincar_ppo.script_checker.runner import ScriptError, ScriptRunner
from mountaincar_ppo.training.pool import LocalPool
from tests.helpers import get_command_line, read_directory_tree, wait_until
from tests.script_checker.helpers import MAKE_ENV, SHORT_RUN, run_script

# Both children leave the process group, and the second is orphaned. Their arguments hold a tag.
START_CHILDREN = """
import os, psutil, subprocess, sys, time
tag = "child of " + sys.argv[1]
sleeper = [sys.executable, "-S", "-c", "import time; time.sleep(600)", tag]
subprocess.Popen(sleeper, start_new_session=True)
starter = f"import subprocess; subprocess.Popen({sleeper}, start_new_session=True)"
subprocess.run([sys.executable, "-S", "-c", starter])
"""
COUNT_CHILDREN = """
command_lines = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
print(sum(tag in command_line for command_line in command_lines), "children are running")
"""
HANG = START_CHILDREN + "time.sleep(600)"


def count_children(tag):
    processes = psutil.process_iter(["cmdline"])
    return sum(f"child of {tag}" in (process.info["cmdline"] or []) for process in processes)


def test_timeout_reports_location_and_kills_children(script, tmp_path, monkeypatch):
    def expire_timeout_once_started(_n_steps):
        if count_children(tmp_path) == 2:
            monkeypatch.setattr(runner, "HEARTBEAT_TIMEOUT_SECONDS", 0)

    on_steps = expire_timeout_once_started
    script_runner = ScriptRunner(script(HANG), [str(tmp_path)], LocalPool(1), on_steps)
    with pytest.raises(ScriptError, match=r"(?s)timed out.*are supported.*stopped at .*ppo.py:\d"):
        script_runner.get_traces(SHORT_RUN)
    assert runner.HEARTBEAT_TIMEOUT_SECONDS == 0, "the children never started"
    wait_until(lambda: not count_children(tmp_path), 10)


@pytest.mark.parametrize("exit_statement", ["sys.exit(1)", "os._exit(1)"])
def test_children_are_killed_when_script_exits(script, tmp_path, exit_statement):
    with pytest.raises(ScriptError, match="2 children are running"):
        run_script(script(START_CHILDREN + COUNT_CHILDREN + exit_statement), tmp_path)
    wait_until(lambda: not count_children(tmp_path), 10)


def test_killing_command_kills_script_and_children(script, tmp_path):
    arguments = "script", script(HANG), "--jobs", 1, "--", tmp_path
    with subprocess.Popen(get_command_line("compare", *arguments)) as process:
        wait_until(lambda: count_children(tmp_path) == 2)
        process.kill()
    wait_until(lambda: not count_children(tmp_path), 10)


def limit_landlock_abi(monkeypatch, abi):
    """Make the script's process behave as on a kernel with Landlock version `abi`."""
    if sandbox.get_landlock_abi() < abi:
        pytest.skip(f"This system lacks Landlock ABI {abi}.")
    if sandbox.get_landlock_abi() > abi and get_start_method() != "fork":
        pytest.skip("Only a forked run inherits the patch.")
    monkeypatch.setattr(sandbox, "get_landlock_abi", lambda: abi)


@pytest.fixture
def project(script, tmp_path):
    directory = tmp_path / "project"
    for name in ("a.txt", "b.pt", "models/c.npy", "d.log", "../e.txt", "f.pt"):
        script("original", name)
    (directory / "large.pt").write_bytes(bytes(sandbox.MAX_COPIED_BYTES + 1))
    with closing(sqlite3.connect(directory / "results.db")) as database:
        database.execute("create table results (score)")
    script("ACTION = 0.25", "wrappers.py")  # has the name of one of this project's packages
    return directory


WRITE_FILES = """
import os, pathlib, sqlite3, sys, torch, wrappers
sandbox, project = pathlib.Path(wrappers.__file__).parent, pathlib.Path(sys.argv[1])
assert open("a.txt").read() == "original"
os.remove("a.txt")
torch.save({}, sandbox / "b.pt")
np.save("models/c.npy", 1)
with open(project / "d.log", "a") as log:
    log.write(" and more")
assert (project / "d.log").read_text() == "original and more"
pathlib.Path("../e.txt").write_text("")
torch.save({}, project / "f.pt")
os.makedirs(project / "new" / "run")
torch.save({}, project / "new" / "run" / "policy.pt")
torch.save({}, "large.pt")
sqlite3.connect(sandbox / "results.db").execute("drop table results")
env.step([wrappers.ACTION])
"""
READ_LINKED_FILES = "assert os.path.getsize('large.pt') > 2**24 and os.path.getsize('../e.txt')"


@pytest.mark.parametrize("abi", [0, 3])
def test_writes_are_redirected(script, project, monkeypatch, abi):
    limit_landlock_abi(monkeypatch, abi)
    path = script(MAKE_ENV + WRITE_FILES + (READ_LINKED_FILES if abi else ""))
    expected = read_directory_tree(project.parent)
    assert run_script(path, project).actions == [0.25]
    assert read_directory_tree(project.parent) == expected
    assert not (project / "new").exists()


PYTHON_WRITES = [
    "os.remove(project + '/a.txt')",
    "os.open(project + '/new', os.O_CREAT | os.O_WRONLY)",
    "sqlite3.connect(project + '/results.db').execute('drop table results')",
]
NATIVE_WRITES = [
    "torch._C.PyTorchFileWriter(project + '/b.pt')",
    "assert not os.system('echo > large.pt')",
]
IMPORTS = "import os, sqlite3, sys, torch\nproject = sys.argv[1]\n"


ATTEMPT_WRITES = """
for statement in sys.argv[2:]:
    try:
        exec(statement)
    except (PermissionError, sqlite3.OperationalError, RuntimeError, AssertionError):
        env.step([0.25])
"""


@pytest.mark.parametrize(
    ("abi", "statements"), [(0, PYTHON_WRITES), (3, PYTHON_WRITES + NATIVE_WRITES)]
)
def test_unredirected_write_is_denied(script, project, monkeypatch, abi, statements):
    limit_landlock_abi(monkeypatch, abi)
    path = script(MAKE_ENV + IMPORTS + ATTEMPT_WRITES)
    expected = read_directory_tree(project)
    assert run_script(path, project, *statements).actions == [0.25] * len(statements)
    assert read_directory_tree(project) == expected


CHANGE_SIZE_AND_METADATA = """
from contextlib import suppress
path = project + "/a.txt"
for function, arguments in [
    (os.truncate, [0]), (os.open, [os.O_RDONLY | os.O_TRUNC]),
    (os.chmod, [0o400]), (os.utime, [(0, 0)]),
]:
    with suppress(PermissionError):
        function(path, *arguments)
os.chmod("a.txt", 0o600)  # The sandbox's copy is not restricted.
env.step([0.25])
"""


@pytest.mark.parametrize("abi", [0, 2, 3])
def test_truncation_and_metadata_changes_are_denied(script, project, monkeypatch, abi):
    limit_landlock_abi(monkeypatch, abi)
    expected = (project / "a.txt").stat()
    path = script(MAKE_ENV + IMPORTS + CHANGE_SIZE_AND_METADATA)
    assert run_script(path, project).actions == [0.25]
    actual = (project / "a.txt").stat()
    for field in ("st_size", "st_mode", "st_mtime_ns"):
        assert getattr(actual, field) == getattr(expected, field)


@pytest.mark.parametrize(("abi", "expected"), [(0, ["modify"]), (2, ["truncate"]), (3, [])])
@pytest.mark.usefixtures("without_checks")
def test_warning_names_unrestricted_operation(script, monkeypatch, abi, expected):
    limit_landlock_abi(monkeypatch, abi)
    result = check_script(script(MAKE_ENV + "env.step([0.0])"), checks_only=True, jobs=1)
    assert re.findall(r"able to (\w+) files", " ".join(result.remarks)) == expected
