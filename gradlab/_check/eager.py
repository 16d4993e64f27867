"""`--eager`: runs what the script gave to torch.compile as it is written."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gradlab._launch.inheritance import AfterImport


class _EagerStance:
    """torch's `force_eager`, except for `torch.cond` and its like, which compile or else fail."""

    backend = None
    skip_guard_eval_unsafe = False

    def __init__(self, compiling_files: tuple[str, ...]) -> None:
        self._compiling_files = compiling_files

    @property
    def stance(self) -> str:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        must_compile = any(file.startswith(self._compiling_files) for file in files)
        return "default" if must_compile else "force_eager"


@contextmanager
def uncompiled() -> Iterator[None]:
    """By a stance, under which `torch.compile` still returns its wrapper, with the same keys.

    The script's own stances are ignored: `fail_on_recompile` would fail, with nothing compiled.
    It waits for the script to import the compiler, which takes seconds.
    """
    from gradlab._capture import torch_internals as internals

    with ExitStack() as stack:

        def take_stance(compiler: Any) -> None:
            stance = _EagerStance(internals.ALWAYS_COMPILING_FILES)
            if (set_stance := getattr(compiler.decorators, internals.SET_STANCE, None)) is None:
                return  # the report then says that compiled regions were not seen
            stack.callback(set_stance, set_stance(stance))
            stack.callback(setattr, compiler.decorators, internals.SET_STANCE, set_stance)
            setattr(compiler.decorators, internals.SET_STANCE, lambda wanted: stance)

        stack.callback(AfterImport(internals.COMPILER, take_stance).cancel)
        yield
