import subprocess
import sys
from textwrap import dedent

from tests.helpers import ROOT

SIGNAL_IN_FINALIZER = """
import signal, sys, time
from mountaincar_ppo.cli.common import run_command

class Finalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

def command():
    try:
        Finalizer()
        while True:
            time.sleep(0.01)
    finally:
        print("cleanup ran", flush=True)

sys.exit(run_command(command))
"""


def test_sigint_during_finalizer_stops_command_cleanly():
    command = [sys.executable, "-c", SIGNAL_IN_FINALIZER]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout, process.stderr) == (130, "cleanup ran\n", "")


def test_sigint_during_extension_initialization_stops_command_cleanly():
    source = """
        import _imp, signal, sys, time
        from mountaincar_ppo.cli.common import run_command

        def send_signal_in_ft2font(frame, event, _):
            caller = frame.f_back.f_locals  # of importlib's `_call_with_frames_removed`
            if event == "call" and caller.get("f") is _imp.exec_dynamic:
                if caller["args"][0].__name__ == "matplotlib.ft2font":
                    sys.setprofile(None)
                    signal.raise_signal(signal.SIGINT)

        def import_extension():
            sys.setprofile(send_signal_in_ft2font)
            import matplotlib.ft2font
            for _ in range(500):
                time.sleep(0.01)
            return 0

        sys.exit(run_command(import_extension))
    """
    process = subprocess.run([sys.executable, "-c", dedent(source)], cwd=ROOT, capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")
