"""Turns `accelerate` on in each process of `hopper-gemm run`, once that has imported PyTorch.

Not sooner: a program may set variables that PyTorch reads as it is imported, and many a process
never needs it. So this module imports nothing but the standard library at its top.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TALLY = "hopper_gemm.bench.run.tally"


class _Run:
    """This process's part in the run. It is also the import hook that waits for PyTorch."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._tally: Any = None
        self._is_importing = False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        # Our package imports PyTorch before it is whole itself, so then it is the one to wait for.
        if name not in ("torch", "hopper_gemm") or self._is_importing or self._tally:
            return None
        self._is_importing = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_importing = False
        if spec is not None and spec.loader is not None:
            self._start_after(spec.loader)
        return spec

    def _start_after(self, loader: Any) -> None:
        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            self._is_importing = True
            try:
                loader.exec_module(module)
                self._tally = self._import_tally().Tally(self._settings["record"])
            finally:
                self._is_importing = False

        loader.exec_module = exec_module

    def _import_tally(self) -> Any:
        sys.path.append(parent := self._settings["package_parent"])  # it may not be installed
        try:
            return importlib.import_module(_TALLY)
        finally:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(parent)]

    def finish(self) -> None:
        """Leaves this process's counts in the folder. The first process then sums them up."""
        folder, record = self._settings["folder"], self._settings["record"]
        if os.getpid() != self._pid:  # a fork, whose counts began as its parent's
            return
        if self._tally:
            self._tally.leave_in(folder)
        if self._pid != self._settings["pid"]:
            return
        if self._tally:
            sys.modules[_TALLY].sum_up(folder, record)
        elif os.listdir(folder):  # only its children used PyTorch, which cannot be imported at exit
            import subprocess

            os.environ.pop("HOPPER_GEMM_RUN", None)
            command = [sys.executable, "-m", _TALLY, folder, *filter(None, [record])]
            subprocess.run(command, cwd=self._settings["package_parent"], check=False)
        else:
            os.rmdir(folder)
            print("hopper-gemm: the program did not import PyTorch.", file=sys.stderr)


def _start() -> None:
    settings = json.loads(os.environ.get("HOPPER_GEMM_RUN", "{}"))
    if settings.get("prefix") == sys.prefix:  # another environment may lack what we need
        run = _Run(settings)
        sys.meta_path.insert(0, run)
        atexit.register(run.finish)  # the first to be registered runs last


def _give_way() -> None:
    """Leaves `sys.path` as it would have been, and runs any `sitecustomize` that this one hid."""
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
    _give_way()
