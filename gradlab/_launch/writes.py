"""Notices that this process is about to replace or delete a file, and backs that up first.

Python's audit events show its own file functions, under whatever name they were imported.
"""

import errno
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from gradlab._launch.backups import Backups, HeldBack, Restorer, contents, is_folder
from gradlab._launch.file_events import EVENTS, FileChange, FileChanges
from gradlab._launch.inheritance import AfterImport, wrap

# Compiled code raises no audit event. By module: the function, and the place of its file's name.
_NATIVE_WRITERS = [
    ("torch", "PyTorchFileWriter.__init__", 1),
    ("torch", "ScriptModule.save", 1),
    ("safetensors", "serialize_file", 1),
    ("safetensors.numpy", "serialize_file", 1),
    ("safetensors.torch", "serialize_file", 1),
    ("h5py.h5f", "create", 0),
]
_NO_FILES = ("/dev/", "/proc/", "/sys/")

_active: list["WriteWatcher"] = []


def note_outputs(*paths: Path) -> None:
    """These are gradlab's own too. A rank's files are known only once it has formed its group."""
    for watcher in _active:
        watcher._own.update(Path(os.path.realpath(path)) for path in paths)


class WriteWatcher:
    """Backs up, for one process, each file that was there before the run and is about to change.

    Until the run is stopped it leaves edits in place alone, as those are of memory-mapped data.
    """

    def __init__(self, backups: Backups, own: Iterable[Path], settles: bool = False) -> None:
        """`own` are gradlab's outputs. A process that `settles` the backups needs a restorer."""
        self._backups, self._settles = backups, settles
        self._own = {Path(os.path.realpath(path)) for path in own}
        self._was_there: dict[Path, bool] = {}
        self._restorer: Restorer | None = None
        self._stopped = self._settled = False
        self._thread = threading.local()
        self._undo = ExitStack()
        self._pid = os.getpid()

    def start(self) -> None:
        if self in _active:
            return
        _add_audit_hook()
        _active.append(self)
        self._undo.callback(_active.remove, self)
        for module, name, position in _NATIVE_WRITERS:
            waiting = AfterImport(module, partial(self._wrap, name, position))
            self._undo.callback(waiting.cancel)

    def script_stopped(self) -> None:
        """Note that gradlab is about to end the script, so that all its changes are undone."""
        if not self._stopped:
            self._stopped = True
            # If this fails, no backup can be made either, and so no file is replaced.
            with self._own_work(), suppress(OSError):
                self._backups.note_stop()
            self.start()

    def settle(self) -> HeldBack:
        """As `Backups.settle`. Until `close`, a stopped script's late writes are then refused."""
        self._stopped |= self._backups.stopped
        self._settled = True
        try:
            with self._own_work():
                return self._backups.settle(self._stopped)
        finally:
            if self._restorer is not None:
                self._restorer.dismiss()
            if not self._stopped:
                self.close()

    def close(self) -> None:
        self._undo.close()

    def notice(self, changes: FileChanges) -> None:
        """Back up what is about to change. If that fails, its OSError prevents the change."""
        if getattr(self._thread, "busy", False):
            return
        with self._own_work():
            found = []
            with suppress(OSError, TypeError, ValueError):  # the call will say what is wrong
                for name, change in changes:
                    found.append((_resolved(name, change), change))
            for path, change in found:
                if path is not None and path not in self._own:
                    self._before(path, change)

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        was_busy, self._thread.busy = getattr(self._thread, "busy", False), True
        try:
            yield
        finally:
            self._thread.busy = was_busy

    def _wrap(self, name: str, position: int, module: Any) -> None:
        def write(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self in _active:
                self.notice((file, FileChange.OVERWRITE) for file in args[position : position + 1])
            return original(*args, **kwargs)

        holder, _, attribute = name.rpartition(".")
        with suppress(AttributeError, KeyError):  # not in this version
            owner = attrgetter(holder)(module) if holder else module
            self._undo.callback(setattr, owner, attribute, vars(owner)[attribute])
            wrap(owner, attribute, write)

    def _before(self, path: Path, change: FileChange) -> None:
        backups = self._backups
        if path.is_relative_to(backups.folder):
            raise PermissionError(errno.EACCES, "gradlab keeps its backups here", str(path))
        if not self._is_older(path) or not self._must_undo(change):
            return
        if self._settled:
            raise PermissionError(errno.EACCES, "gradlab has stopped the script", str(path))
        whole = change in (FileChange.MOVE, FileChange.UNLINK) and not path.is_symlink()
        files = [path, *contents(path)] if whole else [path]
        for file in files:
            if is_folder(file):
                wanted = whole and not self._is_recent(file)
            else:
                wanted = self._is_older(file) and (file.is_file() or file.is_symlink())
            if wanted:
                self._keep(file, in_place=change is not FileChange.UNLINK)

    def _must_undo(self, change: FileChange) -> bool:
        if change is FileChange.APPEND:
            return self._backups.unasked
        if change is FileChange.EDIT:
            return self._stopped or self._backups.stopped
        return change is not FileChange.CREATE

    def _is_older(self, path: Path) -> bool:
        """Whether it is from before the run, going by how it was when it was first touched."""
        if (known := self._was_there.get(path)) is not None:
            return known
        if any(self._was_there.get(parent) is False for parent in path.parents):
            return False
        try:
            # A folder's time is that of its last entry, so it may still hold older files.
            older = not self._is_recent(path) or path.is_dir()
        except OSError as error:
            if self._backups.unasked and error.errno == errno.ENOENT:
                self._backups.note_new(path)
            older = False
        return self._was_there.setdefault(path, older)

    def _is_recent(self, path: Path) -> bool:
        """Whether this run wrote it. Never true on a file server, whose clock may be ahead."""
        status = path.lstat()
        is_local = status.st_dev == _local_device()
        return is_local and self._backups.since <= status.st_mtime <= time.time()

    def _keep(self, path: Path, in_place: bool) -> None:
        if self._settles and self._restorer is None and os.getpid() == self._pid:
            self._restorer = Restorer(self._backups)
        try:
            self._backups.keep(path, in_place)
        except OSError as error:
            if os.path.lexists(path):
                problem = f"gradlab cannot back it up in {self._backups.folder} ({error.strerror})"
                raise OSError(error.errno, problem, str(path)) from None


@cache
def _local_device() -> int | None:
    with suppress(OSError):
        return os.stat(tempfile.gettempdir()).st_dev
    return None


def _resolved(name: Any, change: FileChange) -> Path | None:
    """What the change will really reach. None for a descriptor, a device or Python's caches."""
    try:
        text = os.fsdecode(name)
        if os.path.abspath(text).startswith(_NO_FILES) or "__pycache__" in text or not text:
            return None
        folder, last = os.path.split(text)
        if change in (FileChange.MOVE, FileChange.UNLINK, FileChange.CREATE) and last.strip("."):
            return Path(os.path.realpath(folder), last)  # a link itself, and not its target
        return Path(os.path.realpath(text))
    except (TypeError, ValueError, OSError):
        return None


@cache
def _add_audit_hook() -> None:
    """Add the hook that tells the active watchers, once, since Python cannot remove one."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        # Nearly all calls are for `frame.f_code` or `id()`. To compare a name costs less than to
        # look it up, as each call has a new string, which would have to be hashed.
        if event == "object.__getattr__" or event == "builtins.id":
            return
        if event in events:
            for watcher in active:
                watcher.notice(events[event](*args))

    events, active = EVENTS, _active  # Python clears a module's globals as it exits
    sys.addaudithook(hook)
