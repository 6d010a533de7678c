"""Packhorse, a cluster job scheduler.

The names in `__all__` are the public Python API. Every module below this package is private, and may change in any
release. The names are loaded on first use, so that the command line pays only for what it needs.
"""

TYPE_CHECKING = False  # Importing `typing` for this one name would slow every command.
if TYPE_CHECKING:
    from packhorse.client.python.public import Cluster, Job, grid
    from packhorse.model.api import JobInfo, Result
    from packhorse.model.errors import (
        InvalidRequest,
        NotAllowed,
        NotFound,
        OutputMissing,
        PackhorseError,
        Unavailable,
        WrongState,
    )
    from packhorse.model.spec.signals import WarningSignal
    from packhorse.model.spec.specs import JobSpec, TaskSpec
    from packhorse.model.spec.states import JobState, TaskState, TaskType, Unit
    from packhorse.model.spec.values import Bounds, Resources, Sweep
    from packhorse.soa.exiting import on_exiting
    from packhorse.soa.pickling import RemoteError
    from packhorse.soa.public import Executor, Session

__all__ = [
    "Bounds",
    "Cluster",
    "Executor",
    "InvalidRequest",
    "Job",
    "JobInfo",
    "JobSpec",
    "JobState",
    "NotAllowed",
    "NotFound",
    "OutputMissing",
    "PackhorseError",
    "RemoteError",
    "Resources",
    "Result",
    "Session",
    "Sweep",
    "TaskSpec",
    "TaskState",
    "TaskType",
    "Unavailable",
    "Unit",
    "WarningSignal",
    "WrongState",
    "grid",
    "on_exiting",
]

_MODULES = (
    "model.errors",
    "model.spec.states",
    "model.spec.values",
    "model.spec.signals",
    "model.spec.specs",
    "model.api",
    "client.python.public",
)
_MODULES_OF_SESSIONS = ("soa.exiting", "soa.pickling", "soa.public")

if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name):
        import importlib

        for module in (*_MODULES, *_MODULES_OF_SESSIONS) if name in __all__ else ():
            if found := getattr(importlib.import_module(f"packhorse.{module}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module 'packhorse' has no attribute {name!r}")

    def __dir__():
        return __all__
