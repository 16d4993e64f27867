"""Which paths a call is about to change, and how, going by Python's audit event for it."""

import enum
import glob
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


class FileChange(enum.Enum):
    """What is about to happen at a path."""

    CREATE = enum.auto()  # it fails, or does nothing, if something is there
    APPEND = enum.auto()
    EDIT = enum.auto()
    OVERWRITE = enum.auto()
    MOVE = enum.auto()  # under its new name it may be written to
    UNLINK = enum.auto()


FileChanges = Iterator[tuple[Any, FileChange]]


def _opened(name: Any, mode: object, flags: int) -> FileChanges:
    if flags & os.O_EXCL:
        yield name, FileChange.CREATE
    elif flags & os.O_TRUNC:
        yield name, FileChange.OVERWRITE
    elif flags & os.O_APPEND:
        yield name, FileChange.APPEND
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        yield name, FileChange.EDIT


def _renamed(source: Any, target: Any, source_folder: int, target_folder: int) -> FileChanges:
    yield _within(source_folder, source), FileChange.MOVE
    if not (os.path.isdir(target) and not os.path.islink(target) and os.listdir(target)):
        yield _within(target_folder, target), FileChange.UNLINK


def _removed(name: Any, folder: int | None = None) -> FileChanges:
    yield _within(folder, name), FileChange.UNLINK


def _within(folder: int | None, name: Any) -> Any:
    """The path of a name that may be relative to a descriptor, which only Linux can resolve."""
    if folder is None or folder < 0:
        return name
    with suppress(OSError):
        return os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(name))
    return None


def _one(position: int, change: FileChange) -> Callable[..., FileChanges]:
    return lambda *args: iter([(args[position], change)])


def _started(command: Any, folder: Any = None) -> FileChanges:
    """Another program's writes cannot be seen, so go by the files that its command names."""
    base = os.fsdecode(folder or "")
    parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
    words = [*map(os.fsdecode, parts)]
    is_script = len(words) == 1 or (words[1] == "-c" and words[0].endswith("sh"))
    commands = _simple_commands(words[-1]) if is_script else [words]
    for program, *arguments in commands:
        if program in (">", ">>"):
            change = FileChange.OVERWRITE if program == ">" else FileChange.APPEND
            yield from ((path, change) for path in _paths(arguments[:1], base))
        else:
            yield from _by_program(os.path.basename(program), _paths(arguments, base))


def _simple_commands(script: str) -> Iterator[list[str]]:
    """A shell's line, parted at its operators. A redirection counts as a command of its own."""
    lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    command: list[str] = []
    for word in (*lexer, ";"):
        if word.strip(lexer.punctuation_chars):
            command.append(word)
            continue
        if command:
            yield command
        command = [word.lstrip("&")] if word.endswith(">") else []


def _paths(words: list[str], base: str) -> list[str]:
    """The files that a command's words may name, also as `--name=value`, a glob or `$HOME`."""
    values = (word.rpartition("=")[2] for word in words)
    patterns = [os.path.expanduser(os.path.expandvars(v)) for v in values if not v.startswith("-")]
    names = (name for p in patterns for name in glob.glob(p, root_dir=base or None) or [p])
    return [os.path.join(base, name) for name in names]


def _by_program(program: str, paths: list[str]) -> FileChanges:
    if program in ("mv", "cp", "rsync", "ln") and paths:
        *sources, target = paths
        targets = [target]
        if os.path.isdir(target):
            targets = [os.path.join(target, os.path.basename(source)) for source in sources]
        if program == "mv":
            yield from ((source, FileChange.MOVE) for source in sources)
        change = FileChange.UNLINK if program in ("mv", "ln") else FileChange.OVERWRITE
        yield from ((path, change) for path in targets)
    else:
        known = {"rm": FileChange.UNLINK, "tee": FileChange.OVERWRITE}
        yield from ((path, known.get(program, FileChange.EDIT)) for path in paths)


def _connected(database: Any) -> FileChanges:
    name = os.fsdecode(database).removeprefix("file:").partition("?")[0]
    return ((name + suffix, FileChange.APPEND) for suffix in ("", "-wal", "-shm") if name)


EVENTS: dict[str, Callable[..., FileChanges]] = {
    "open": _opened,
    "os.rename": _renamed,
    "os.remove": _removed,
    "os.rmdir": _removed,
    "shutil.rmtree": _removed,
    "os.truncate": _one(0, FileChange.OVERWRITE),
    "os.mkdir": _one(0, FileChange.CREATE),
    "os.link": _one(1, FileChange.CREATE),
    "os.symlink": _one(1, FileChange.CREATE),
    "os.utime": _one(0, FileChange.APPEND),
    "os.chmod": _one(0, FileChange.APPEND),
    "sqlite3.connect": _connected,
    "os.system": _started,
    "subprocess.Popen": lambda program, command, folder, env: _started(command, folder),
}
