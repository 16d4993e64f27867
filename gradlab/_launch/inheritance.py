"""Carries a task into the processes that a script starts, and into theirs.

A new Python gets it through `startup/sitecustomize.py`, and a fork through these wrappers. Only
one that imports torch loads the rest of gradlab, so this module needs nothing but Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# In a child's own folder: it trains and has yet to end; it is asked for its result; its exit code.
TRAINS, ASKED, STATUS = "trains", "asked", "status"
UNFOLLOWED = ".unfollowed"  # the suffix of a file that says why a process trained unwatched

_VARIABLE = "GRADLAB_FOLLOW"  # names the folder that all the processes share
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_ANSWER_SECONDS = 5.0


class AfterImport:
    """An import finder that calls an action with a module, as soon as that has been imported."""

    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action = name, action
        if name in sys.modules:
            action(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Hooks the module's loader. Libraries also call this only to ask if it is installed."""
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self.cancel()
                self._action(module)

        loader.exec_module = execute_then_act
        return spec


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """For the rest of the process, have `wrapper(original, ...)` called in a function's place."""
    original = getattr(owner, name, None)
    if original is None:  # not on this platform
        return

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if not isinstance(owner, type):
        replacement.__module__ = getattr(owner, "__name__", "")  # where pickle looks for it
    setattr(owner, name, replacement)


def ask(child: str) -> None:
    """Have the child with this folder hand in what it has, if it trains, and wait for that."""
    files = [os.path.join(child, name) for name in (TRAINS, ASKED)]
    deadline = time.monotonic() + _ANSWER_SECONDS
    with suppress(OSError):
        open(files[1], "w").close()
    while all(map(os.path.exists, files)) and time.monotonic() < deadline:
        time.sleep(0.01)


class _ProcessHooks:
    """Wraps the functions that start and end processes, and starts this process's follower."""

    def __init__(self) -> None:
        self.folder = ""
        self.make_folder: Callable[[], str] | None = None  # in the first process only
        self.wanted = False  # whether to follow this process
        self.forked = False
        self.follower: Any = None
        self._make_follower: Any = None

    def install(self, make_follower: Callable[[str, bool], Any]) -> None:
        """`make_follower` takes the shared folder, and whether the process is a fork."""
        if self._make_follower is not None:
            return
        self._make_follower = make_follower
        wrap(os, "fork", self._fork)
        wrap(os, "system", self._launch)
        wrap(os, "execv", self._launch)
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            wrap(os, name, functools.partial(self._launch_in, 2))
        wrap(os, "kill", self._kill)
        wrap(os, "killpg", self._kill)
        wrap(os, "waitpid", self._wait)
        popen = functools.partial(self._launch_in, 7)
        AfterImport("subprocess", lambda module: wrap(module.Popen, "_execute_child", popen))
        AfterImport("multiprocessing.process", self._wrap_processes)
        AfterImport("torch", lambda torch: self._follow())

    def _wrap_processes(self, module: Any) -> None:
        wrap(module.BaseProcess, "start", self._launch)
        wrap(module.BaseProcess, "_bootstrap", self._bootstrap)
        if sys.platform == "win32":  # elsewhere these call `os.kill`
            for name in ("terminate", "kill"):
                wrap(module.BaseProcess, name, self._terminate)

    def _variables(self, given: Any) -> dict[str, str]:
        """The environment variables to add to the `given` ones, so that a child is followed."""
        if not self.folder and self.make_folder is not None:
            self.folder = self.make_folder()
        path = os.pathsep.join(filter(None, [_STARTUP, os.fsdecode(given.get("PYTHONPATH", ""))]))
        return {"PYTHONPATH": path, _VARIABLE: self.folder} if self.folder else {}

    def _launch(self, launch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for name, value in self._variables(os.environ).items():
            os.putenv(name, value)  # children inherit it, but `os.environ` does not show it
        return launch(*args, **kwargs)

    def _launch_in(self, place: int, execute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Wraps a function whose argument at this place may be the child's whole environment."""
        env = args[place] if len(args) > place else None
        if env is not None:
            env = {os.fsdecode(name): value for name, value in env.items()}
            args = (*args[:place], {**env, **self._variables(env)}, *args[place + 1 :])
        return self._launch(execute, *args, **kwargs)

    def _fork(self, fork: Callable[[], int]) -> int:
        pid: int = self._launch(fork)
        if pid == 0:
            caller = sys._getframe(2).f_globals.get("__name__", "")
            self.make_folder, self.follower, self.forked = None, None, True
            self.wanted = not caller.startswith("multiprocessing.")  # then `_bootstrap` decides
            self._follow()
        return pid

    def _bootstrap(self, bootstrap: Callable[..., int], process: Any, *args: Any, **kw: Any) -> int:
        """Wraps all that a multiprocessing child runs, whatever its start method."""
        home = getattr(getattr(process, "_target", None), "__module__", None)
        self.wanted = not str(home).startswith("torch.utils.data")
        if not self.wanted:
            return bootstrap(process, *args, **kw)

        def run(original: Callable[[], None]) -> None:
            try:
                original()
            except BaseException as error:
                if self.follower is not None:
                    self.follower.raised(error)
                raise

        wrap(process, "run", run)
        self._follow()
        status = bootstrap(process, *args, **kw)
        if self.follower is not None:
            self.follower.finish(status)
        return status

    def _follow(self) -> None:
        ready = self.wanted and self.follower is None and "torch" in sys.modules
        if not ready or not os.path.isdir(self.folder):
            return
        try:
            self.follower = self._make_follower(self.folder, self.forked)
        except Exception as error:  # the process must run all the same
            self.wanted = False
            self._tell_if_it_trains(f"{sys.executable}: {error}")

    def _tell_if_it_trains(self, reason: str) -> None:
        autograd = sys.modules["torch"].autograd
        original = autograd.backward

        def tell(backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            autograd.backward = original
            name = os.path.join(self.folder, f"{os.getpid()}{UNFOLLOWED}")
            with suppress(OSError), open(name, "wb") as file:
                file.write(os.fsencode(reason))
            return backward(*args, **kwargs)

        wrap(autograd, "backward", tell)

    def _folders_of(self, pid: int) -> list[str]:
        with suppress(OSError):
            names = os.listdir(self.folder) if self.folder else []
            return [os.path.join(self.folder, n) for n in names if n.startswith(f"{pid}-")]
        return []

    def _kill(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        """Takes a child's result before SIGKILL or SIGTERM, as a pool ends its workers that way.

        A signal handler in the child could not run while that is stuck in a collective.
        """
        if number in (9, 15) and pid != os.getpid():
            for child in self._folders_of(pid):
                ask(child)
        kill(pid, number)

    def _terminate(self, terminate: Callable[[Any], None], process: Any) -> None:
        self._kill(lambda *_: terminate(process), process.pid, 15)

    def _wait(self, wait: Callable[[int, int], tuple[int, int]], *args: int) -> tuple[int, int]:
        """Note a child's exit code in its folder, since only its own parent learns it."""
        pid, status = wait(*args)
        if not (pid and status):
            return pid, status
        for child in self._folders_of(pid):
            with suppress(OSError, ValueError, AttributeError):  # such as one that only paused
                code = os.waitstatus_to_exitcode(status)
                with open(os.path.join(child, STATUS), "w") as file:
                    file.write(str(code))
        return pid, status


_hooks = _ProcessHooks()


def pass_on(make_folder: Callable[[], str], make_follower: Callable[[str, bool], Any]) -> None:
    """Have this process's children followed. The folder is made when the first one starts."""
    _hooks.folder, _hooks.make_folder, _hooks.wanted = "", make_folder, False
    _hooks.install(make_follower)


def start_in_new_python(make_follower: Callable[[str, bool], Any]) -> None:
    """Take the task from the environment, and leave that as it would be without gradlab."""
    _hooks.folder = os.environ.pop(_VARIABLE, "")
    entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
    if own := [entry for entry in entries if entry != _STARTUP]:
        os.environ["PYTHONPATH"] = os.pathsep.join(own)
    # One that multiprocessing started waits for `_bootstrap`, which knows what it is there for.
    _hooks.wanted = not any(
        word.startswith(("from multiprocessing.", "import sys; from multiprocessing."))
        for word in getattr(sys, "orig_argv", ())
    )
    _hooks.install(make_follower)
