"""The settings of a Python process that a forked worker would inherit, and that an Executor's hosts are given."""

import decimal
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple


class _Logger(NamedTuple):
    name: str
    level: int
    propagate: bool
    handlers: list[Callable[[], logging.Handler]]
    """What makes each of its handlers on a host."""


class Settings:
    def __init__(self, job_environment: Mapping[str, str], job_folder: str) -> None:
        """Note them as they are now. The variables and the folder count only where they differ from the job's."""
        self._variables = {
            name: os.environ.get(name)
            for name in {*job_environment, *os.environ}
            if os.environ.get(name) != job_environment.get(name)
        }
        self._folder = os.getcwd() if os.getcwd() != job_folder else os.curdir
        self._path = sys.path
        script = vars(sys.modules["__main__"])
        self._script: dict[str, Any] = {
            name: script[name] for name in ("__doc__", "__file__", "__package__") if name in script
        }
        self._arguments, self._recursion_limit = sys.argv, sys.getrecursionlimit()
        self._digits, self._decimals = sys.get_int_max_str_digits(), decimal.getcontext()
        self._key = bytes(multiprocessing.current_process().authkey)  # A manager's proxies need it.
        self._filters: list[Any] = [each for each in warnings.filters if each[2].__module__ == "builtins"]
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        self._loggers = [_described(each) for each in loggers if isinstance(each, logging.Logger)]

    def adopt(self) -> None:
        for name, value in self._variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        os.chdir(self._folder)
        vars(sys.modules["__main__"]).update(self._script)
        sys.path[:] = self._path + [folder for folder in sys.path if folder not in self._path]
        sys.argv[:] = self._arguments
        sys.setrecursionlimit(self._recursion_limit)
        sys.set_int_max_str_digits(self._digits)
        decimal.setcontext(self._decimals)
        multiprocessing.current_process().authkey = self._key
        warnings.resetwarnings()
        warnings.filters[:] = self._filters  # type: ignore[index]
        for described in self._loggers:
            logger = logging.getLogger(described.name)
            logger.setLevel(described.level)
            logger.propagate, logger.handlers = described.propagate, [make() for make in described.handlers]


def _described(logger: logging.Logger) -> _Logger:
    """A module that sets up its own logger does so again on the host, so only the script's handlers are copied."""
    if logger.name != "__main__" and logger.name in sys.modules:
        return _Logger(logger.name, logger.level, True, [])
    handlers = [_recipe(each) for each in logger.handlers if isinstance(each, logging.StreamHandler)]
    return _Logger(logger.name, logger.level, logger.propagate, handlers)


def _recipe(handler: "logging.StreamHandler[Any]") -> Callable[[], logging.Handler]:
    file = handler.baseFilename if isinstance(handler, logging.FileHandler) else ""
    stream = "stdout" if handler.stream is sys.stdout else "stderr"
    formatter = handler.formatter if type(handler.formatter) is logging.Formatter else None
    return partial(_handler, file, stream, handler.level, formatter)


def _handler(file: str, stream: str, level: int, formatter: logging.Formatter | None) -> logging.Handler:
    """A handler that writes to the file, or else to the standard stream with this name."""
    handler = logging.FileHandler(file, delay=True) if file else logging.StreamHandler(getattr(sys, stream))
    handler.setLevel(level)
    handler.setFormatter(formatter)
    return handler
