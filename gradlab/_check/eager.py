"""`--eager`: runs what the script gave to torch.compile as it is written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gradlab._launch.inheritance import AfterImport


@contextmanager
def uncompiled() -> Iterator[None]:
    """By a stance, under which `torch.compile` still returns its wrapper, with the same keys.

    It waits for the script to import the compiler, which takes seconds.
    """
    import torch

    from gradlab._capture.torch_internals import COMPILER

    with ExitStack() as stack:

        def take_stance(compiler: object) -> None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))

        stack.callback(AfterImport(COMPILER, take_stance).cancel)
        yield
