"""The text that `why` returns."""


class Answer(str):
    """Text that a debugger, a REPL and a notebook show as `print` would."""

    def __repr__(self) -> str:
        return str.__str__(self)
