"""The subprocess's entry point: run a script as Python would, but seeded, hooked and headless."""

import ast
import gc
import multiprocessing
import os
import re
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import matplotlib
import torch
from threadpoolctl import ThreadpoolController
from torch.overrides import TorchFunctionMode

from mountaincar_ppo.errors import InputError, format_error
from mountaincar_ppo.processes import CLEAN_START_METHOD, HAS_PROCESS_GROUPS
from mountaincar_ppo.script_checker.instrumentation import sandbox
from mountaincar_ppo.script_checker.instrumentation.env_hooks import patch_gymnasium
from mountaincar_ppo.script_checker.instrumentation.notebook import run_notebook
from mountaincar_ppo.script_checker.instrumentation.session import RunSpec, Session, get_call_stack
from mountaincar_ppo.script_checker.instrumentation.torch_hooks import create_torch_modes

OUTPUT_FILE = "output.txt"

# The first optimizer triggers a second of lazy imports. Forked runs inherit them from here.
torch.optim.SGD([torch.zeros(1)])
_THREAD_POOLS = ThreadpoolController()  # Forked runs also inherit this scan of the libraries.


def run_instrumented_script(spec: RunSpec, sandbox_root: Path, pipe: Connection) -> None:
    """Run a script in `sandbox_root`, send its trace through `pipe`, and exit the process."""
    script = spec.script
    _configure_headless_io(sandbox_root / OUTPUT_FILE)
    _THREAD_POOLS.limit(limits=1)
    torch.set_num_threads(1)
    vars(torch)["set_num_threads"] = lambda _: None  # One thread keeps runs deterministic.
    _unload_packages("wrappers", "callbacks")
    _patch_start_methods()

    session = Session(spec, pipe)
    sandbox.become_subreaper(sandbox_root)
    signal.signal(signal.SIGTERM, lambda *_: _kill_process_tree(not session.is_exiting))
    package = None if session.is_notebook else _find_top_level_package(script)
    script_copy = sandbox.SandboxDirectory(sandbox_root).activate(script, package)
    patch_gymnasium(session)
    sys.argv = [str(script_copy), *spec.arguments]
    gc.freeze()  # `gc.get_objects()` then returns only the script's objects.
    modes = create_torch_modes(session)
    _patch_threads(session, modes, script_copy)
    try:
        with _activate_modes(modes):
            if session.is_notebook:
                run_notebook(script_copy, lambda: bool(session.trace.envs))
            elif package:
                _run_as_module(script_copy, script.relative_to(package.parent))
            else:
                runpy.run_path(str(script_copy), run_name="__main__")
    except BaseException as error:
        _record_error(error, session, script_copy)
    session.exit_process(is_script_done=True)


def _find_top_level_package(script: Path) -> Path | None:
    """Return the top-level package's directory, or None if `script` runs outside a package."""
    try:
        nodes = ast.walk(ast.parse(script.read_bytes()))
    except SyntaxError:  # Running the script reports it.
        return None
    level = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    if not level and not (
        script.name == "__main__.py" and script.with_name("__init__.py").exists()
    ):
        return None
    package = script.parents[: level or 1][-1]
    while package.name and package.with_name("__init__.py").exists():
        package = package.parent
    return package


def _run_as_module(script: Path, relative_path: Path) -> None:
    """Run `script` as `python -m` does. `relative_path` starts with its top-level package."""
    parts = relative_path.with_suffix("").parts
    sys.path.append(sys.path.pop(0))  # Sibling modules stay importable, but shadow no library.
    sys.path.insert(0, str(script.parents[len(parts) - 1]))
    _unload_packages(parts[0])
    runpy.run_module(".".join(parts), run_name="__main__", alter_sys=True)


def _unload_packages(*package_names: str) -> None:
    """Remove packages from `sys.modules`, so that the script can import its own by these names."""
    for name in list(sys.modules):
        if name.partition(".")[0] in package_names:
            del sys.modules[name]


def _patch_start_methods() -> None:
    """Accept the script's start method, but fork on Linux: only a fork inherits the hooks."""
    multiprocessing.set_start_method(None, force=True)
    module, context = vars(multiprocessing.context), multiprocessing.get_context(CLEAN_START_METHOD)
    module["_concrete_contexts"].update(spawn=context, forkserver=context)
    module["_default_context"]._default_context = context


def _patch_threads(session: Session, modes: list[TorchFunctionMode], script: Path) -> None:
    """Apply `modes` and error reporting to new threads, since a script may train in one."""
    original_start = threading.Thread.start

    def start_thread(thread: threading.Thread) -> None:
        original_run = thread.run

        def run_thread() -> None:
            try:
                with _activate_modes(modes):
                    original_run()
            except Exception as error:
                if thread is not session.env_thread:
                    raise
                _record_error(error, session, script)
                session.exit_process()

        vars(thread)["run"] = run_thread
        original_start(thread)

    setattr(threading.Thread, "start", start_thread)  # noqa: B010


@contextmanager
def _activate_modes(modes: list[TorchFunctionMode]) -> Iterator[None]:
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


def _configure_headless_io(output_path: Path) -> None:
    """Redirect the standard streams, and disable displays, GPUs and Weights & Biases."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    output_descriptor = os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(output_descriptor, descriptor)
        stream = open(descriptor, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})
    os.environ.update(SDL_VIDEODRIVER="dummy", DISPLAY="", WAYLAND_DISPLAY="")
    os.environ["WANDB_MODE"] = "disabled"  # Otherwise each run is uploaded to the user's account.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    vars(torch.cuda)["is_available"] = vars(torch.backends.mps)["is_available"] = lambda: False
    matplotlib.use("agg")


def _record_error(error: BaseException, session: Session, script: Path) -> None:
    session.trace.error = _report_error(error, script)
    session.trace.exception = format_error(error)


def _report_error(error: BaseException, script: Path) -> str:
    """Print `error` as Python would, and return the message for `Trace.error`."""
    if isinstance(error, SystemExit):
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
        return "exited with an error" if error.code else ""
    if isinstance(error, InputError):
        return f"cannot be checked: {error}"
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_code.co_filename.startswith((str(script), script.name)):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    print(re.sub(r"\n +[~^]+(?=\n)", "", "".join(lines)), file=sys.stderr)  # without caret lines
    # The quoted end of a long traceback may show only a library's frames.
    message = (
        f"crashed at line {frames.tb_lineno}" if frames and script.suffix == ".py" else "crashed"
    )
    if isinstance(error, PermissionError) or "database" in str(error):
        return f"{message}, possibly because files outside its sandbox directory are read-only"
    return message


def _kill_process_tree(print_location: bool) -> None:
    if print_location:
        location = ", called from ".join(get_call_stack()[:4])
        os.write(2, f"\nThe script was stopped at {location}.\n".encode())
    sandbox.kill_children()
    if HAS_PROCESS_GROUPS:
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
