"""What each of our programs does round its own work. Scripts call them in loops, so this imports little."""

import atexit
import gc
import os
import sys
from collections.abc import Callable


def tune_collector() -> None:
    """Keep the garbage collector from walking the imported modules again and again, as they load and at the exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def _load_msgspec() -> None:
    """It uses typing_extensions if that is there, which brings `inspect` and a seventh of a command's time.

    Nothing is lost without it on the versions of Python that we support.
    """
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]


def guarded(command: Callable[[], None]) -> None:
    """Run a command so that the failures a user can cause end in one line, never in a traceback."""
    tune_collector()
    _load_msgspec()
    from packhorse.model.errors import PackhorseError

    # A stream that the shell has closed, as with `2>&-`, is None.
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):  # File names may be any bytes.
            reconfigure(errors="surrogateescape" if stream.encoding == "utf-8" else "replace")
    try:
        command()
        print(end="", flush=True)
    except BrokenPipeError:
        _drop_output()
        sys.exit(141)
    except (PackhorseError, OSError) as error:
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _drop_output() -> None:
    """Discard what standard output would not take, or the interpreter complains when it flushes."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
