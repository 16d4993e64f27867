"""The files that a run has replaced, as they were before it, and their putting back.

The run writes to the real files, so it reads back what it wrote, as under plain Python. Run as a
script, this is the `Restorer`, which puts them back if gradlab is killed first.
"""

import errno
import filecmp
import os
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradlab._support.files import copy_permissions, draft_beside

_WRITERS_SECONDS = 10.0  # that the restorer waits for a killed gradlab's ranks to end


@dataclass
class HeldBack:
    """The files that a stopped run had changed and that were put back, and why any were not."""

    files: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Backups:
    """One run's folder of backups, which all its processes share. It is made when first needed.

    Each backup lies under its file's whole path, so that a person can find it too.
    """

    folder: Path
    since: float  # a local file that was written later is the run's own
    unasked: bool = False  # gradlab added the run, so even its new files and its appends must go
    # Ranks on other machines have backups of their own, and may have had the file before this one.
    oldest_wins: bool = False

    @classmethod
    def new(cls, unasked: bool = False) -> "Backups":
        """Choose a folder, if possible on the working folder's file system, where links work."""
        home = Path.cwd()
        with suppress(OSError):
            temporary = Path(tempfile.gettempdir())
            if temporary.stat().st_dev == home.stat().st_dev or not os.access(home, os.W_OK):
                home = temporary
        folder = home.resolve() / f".gradlab-backups-{secrets.token_hex(6)}"
        return cls(folder, time.time(), unasked)

    @property
    def stopped(self) -> bool:
        """Whether gradlab has stopped any process of the run."""
        return self.unasked or (self.folder / "stopped").exists()

    def note_stop(self) -> None:
        self._make()
        (self.folder / "stopped").touch()

    def note_new(self, path: Path) -> None:
        if os.path.lexists(self._place_of(path)):
            return  # another process of the run has removed it
        self._make()
        with open(self.folder / "new", "ab", buffering=0) as listed:
            listed.write(os.fsencode(path) + b"\0")

    def keep(self, path: Path, in_place: bool) -> None:
        """Back up a file, a link, or a folder without its contents. The first backup stands.

        Unless the file is about to be written `in_place`, a second link to it will do.
        """
        backup, before = self._place_of(path), path.lstat()
        self._make()
        for folder in (*reversed(path.parents), path):
            if is_folder(folder) and not (mirror := self._place_of(folder)).exists():
                mirror.mkdir(folder.stat().st_mode | stat.S_IRWXU, parents=True, exist_ok=True)
        if stat.S_ISDIR(before.st_mode):
            return
        if os.path.lexists(backup):
            if not (in_place and os.path.samestat(before, backup.lstat())):
                return
        elif not in_place and not path.is_symlink():
            with suppress(OSError):  # another file system, or one without links
                return os.link(path, backup)
        if before.st_nlink > 1:
            self._inode_marker(before).touch()
        draft = self.folder / secrets.token_hex(6)
        try:
            _copy(path, draft)
            if _version(before) == _version(path.lstat()):  # else another rank came first
                draft.replace(backup)
        finally:
            draft.unlink(missing_ok=True)

    def settle(self, stopped: bool = False) -> HeldBack:
        """Put the files back if the run was stopped. The folder goes, unless that fails for one."""
        held = HeldBack()
        if stopped or self.stopped:
            try:
                self._remove_new()
            except OSError as error:
                held.problems = [f"cannot remove the run's new files: {error}"]
            for backup, path in self._backups():
                try:
                    if self._put_back(backup, path):
                        held.files.append(str(path))
                except OSError as error:
                    held.problems = [f"cannot put {path} back: {error.strerror}. It is in {backup}"]
        if not held.problems:
            shutil.rmtree(self.folder, ignore_errors=True)
        held.files.sort()
        return held

    def _put_back(self, backup: Path, path: Path) -> bool:
        """Returns whether the run had removed the file, or changed its content."""
        if is_folder(backup):
            if not is_folder(path):
                path.unlink(missing_ok=True)
                path.mkdir(mode=stat.S_IMODE(backup.stat().st_mode))
            return False
        if (
            self.oldest_wins
            and path.is_file()
            and path.lstat().st_mtime_ns < backup.lstat().st_mtime_ns
        ):
            return False
        present = os.path.lexists(path)
        if present and _version(path.lstat()) == _version(backup.lstat()):
            return False
        both_files = all(file.is_file() and not file.is_symlink() for file in (path, backup))
        changed = not (both_files and filecmp.cmp(backup, path, shallow=False))
        if is_folder(path):
            shutil.rmtree(path)
        elif both_files and changed and self._inode_marker(path.stat()).exists():
            shutil.copyfile(backup, path)  # for the sake of its other names
        try:
            backup.replace(path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _copy(backup, draft := draft_beside(path))
            draft.replace(path)
        return changed

    def _inode_marker(self, status: os.stat_result) -> Path:
        """A marker that exists if this file had several hard links when it was written to."""
        return self.folder / f"inode-{status.st_dev}-{status.st_ino}"

    def _make(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def _place_of(self, path: Path) -> Path:
        return self.folder.joinpath("files", path.drive.replace(":", ""), *path.parts[1:])

    def _remove_new(self) -> None:
        """Remove the run's new files, and any backup that one process made of another's."""
        if (listed := self.folder / "new").exists():
            for name in filter(None, listed.read_bytes().split(b"\0")):
                for path in (new := Path(os.fsdecode(name)), self._place_of(new)):
                    with suppress(OSError):
                        _remove(path)
            listed.unlink()

    def _backups(self) -> Iterator[tuple[Path, Path]]:
        """Each backup with the path that it came from. A folder comes before its contents."""
        root = self.folder / "files"
        for backup in sorted(contents(root)):
            first, *rest = backup.relative_to(root).parts
            yield backup, Path(f"{first}:/" if sys.platform == "win32" else f"/{first}", *rest)


class Restorer:
    """A process that settles the backups once this one is gone, unless this one has done so."""

    def __init__(self, backups: Backups, writers: Iterable[int] = ()) -> None:
        """`writers` are the processes that end with this one, and must first be gone too."""
        words = [backups.folder, int(backups.unasked), *writers]
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # then the backups of a killed run stay in their folder
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, *map(str, words)],
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            if hasattr(os, "fork"):
                self._process.wait()

    def dismiss(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()


def contents(folder: Path) -> Iterator[Path]:
    """Every path under the folder, without following a link."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*folders, *files))


def _copy(source: Path, target: Path) -> None:
    shutil.copy2(source, target, follow_symlinks=False)
    if not source.is_symlink():
        copy_permissions(source, target)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_mode


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _remove(path: Path) -> None:
    if is_folder(path):
        shutil.rmtree(path)
    else:
        path.unlink()


def _settle_after_parent(folder: str, unasked: str, *writers: str) -> None:
    if hasattr(os, "fork") and os.fork():
        os._exit(0)  # so that the script finds no child that it did not start
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _WRITERS_SECONDS
    if writers:
        from gradlab._launch.supervisor import find_process, is_running  # slow, so only if needed

        processes = [find_process(int(pid)) for pid in writers]
        while any(map(is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
    if problems := Backups(Path(folder), 0.0, unasked == "1").settle().problems:
        sys.exit(f"gradlab: error: {problems[0]}")


if __name__ == "__main__":
    _settle_after_parent(*sys.argv[1:])
