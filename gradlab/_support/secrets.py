"""Masks what may be a secret, in text that goes into a file which people share."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

MASK = "***"

_URL_LOGIN = re.compile(r"""(?<=://)[^\s"]{1,4096}(?=@)""")
_URL_QUERY = re.compile(r"""([?&#][\w.%-]{1,64}=)([^\s&#"'<>]+)""")
_AUTHORIZATION = re.compile(r"\b((?:Bearer|Basic) )[\w.~+/=-]{8,}")
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|_KEY$", re.IGNORECASE)
_SEPARATORS = re.compile(r"""[\s=,:;'"{}\[\]]+""")
_FRAME = re.compile(r'( *File "[^"\n]*", line \d+.*\n(?: {4}.*\n)?)')
_SHORTEST = 4  # characters; masking `3` or `on` would only garble the text
_UNMISTAKABLE = 8  # from this length on, a value is masked inside other words too

_arguments: list[str] = []


def note_arguments(arguments: Iterable[str]) -> None:
    """Remember the script's arguments, so that they are masked even if it changes `sys.argv`."""
    _arguments.extend(arguments)


def masked(text: str, arguments: Iterable[str] | None = None) -> str:
    """An error's text without credentials, secret variables or the values of the arguments.

    Those are this process's by default. A traceback's frames keep their paths and their code.
    """
    if arguments is None:
        arguments = [*_arguments, *map(str, sys.argv[1:])]
    variables = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    values = {value for value in variables if len(value) >= _UNMISTAKABLE}
    values.update(value for argument in arguments for value in _values_in(argument))
    spellings = sorted({s for value in values for s in _spellings(value)}, key=len, reverse=True)
    parts = _FRAME.split(text)
    if patterns := [_pattern(spelling) for spelling in spellings if spelling in text]:
        parts[::2] = [re.sub("|".join(patterns), MASK, part) for part in parts[::2]]
    text = _URL_LOGIN.sub(MASK, "".join(parts))
    return _AUTHORIZATION.sub(rf"\1{MASK}", _URL_QUERY.sub(rf"\1{MASK}", text))


def masked_source(line: str) -> str:
    """A line of code without the credentials of its URLs. Every column stays where it is."""
    if "://" not in line:
        return line
    line = _URL_LOGIN.sub(lambda match: "*" * len(match[0]), line)
    return _URL_QUERY.sub(lambda match: match[1] + "*" * len(match[2]), line)


def _values_in(argument: str) -> Iterator[str]:
    """The value of `--name=value` or `-nvalue`, and the long parts of a list or a mapping."""
    if argument.startswith("--"):
        argument = argument.partition("=")[2]
    elif argument.startswith("-"):
        argument = argument[2:].removeprefix("=")
    for value in (argument, argument.partition("=")[2]):
        if len(value) >= _SHORTEST:
            yield value
    yield from (part for part in _SEPARATORS.split(argument) if len(part) >= _UNMISTAKABLE)


def _spellings(value: str) -> set[str]:
    encoded = value.encode(errors="replace")
    return {value, repr(value)[1:-1], quote(encoded), quote_plus(encoded)}


def _pattern(value: str) -> str:
    literal = re.escape(value)
    return literal if len(value) >= _UNMISTAKABLE else rf"(?<![^\W_]){literal}(?![^\W_])"
