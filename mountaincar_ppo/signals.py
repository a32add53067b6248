"""Signal handlers that raise an exception only where that is safe."""

import signal
import threading
import traceback
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import FrameType

RETRY_INTERVAL_SECONDS = 0.01
_EXTENSION_LOADER_CODE = {
    ExtensionFileLoader.create_module.__code__,
    ExtensionFileLoader.exec_module.__code__,
}


def set_stop_handler(handler: Callable[[int], None]) -> None:
    """Call `handler` with the number of each SIGINT or SIGTERM.

    The call waits until no extension module is initializing. An exception there, as in Matplotlib's
    `ft2font`, makes the interpreter crash at exit.
    """

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        stack = traceback.walk_stack(frame)
        if any(caller.f_code in _EXTENSION_LOADER_CODE for caller, _ in stack):
            repeat_signal(signal_number)
        else:
            handler(signal_number)

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)


def repeat_signal(signal_number: int) -> None:
    """Raise a signal again after `RETRY_INTERVAL_SECONDS`."""
    threading.Timer(RETRY_INTERVAL_SECONDS, signal.raise_signal, [signal_number]).start()
