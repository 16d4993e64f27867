"""Saves a record as versioned JSON, and loads one back without trusting it."""

import codecs
import os
from pathlib import Path

import msgspec

from gradlab._trace.files import strict_json, write_atomically
from gradlab._trace.integrity import broken_link
from gradlab._trace.record import Record

FORMAT = "gradlab-trace"
VERSION = 1


class TraceError(ValueError):
    """The file is not a trace that this gradlab can read."""


class _Envelope(msgspec.Struct):
    format: str
    version: int
    trace: msgspec.Raw = msgspec.Raw(b"null")


def dumps(record: Record) -> str:
    return strict_json({"format": FORMAT, "version": VERSION, "trace": msgspec.to_builtins(record)})


def save(record: Record, path: str | os.PathLike[str]) -> None:
    write_atomically(path, dumps(record))


def load(path: str | os.PathLike[str]) -> Record:
    return loads(Path(path).read_bytes(), os.fspath(path))


def loads(data: bytes, name: str) -> Record:
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            data = data.decode("utf-16").encode()  # as PowerShell's `>` writes it
        envelope = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_Envelope)
    except msgspec.ValidationError:
        raise TraceError(f"{name} is JSON, but not a gradlab trace") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{name} is damaged, or not a gradlab trace: {error}") from None
    if envelope.format != FORMAT or envelope.version < 1:
        raise TraceError(f"{name} is JSON, but not a gradlab trace")
    if envelope.version > VERSION:
        raise TraceError(
            f"{name} has trace format {envelope.version}, and this gradlab reads up to {VERSION}:"
            " upgrade gradlab to open it"
        )
    try:
        # strict=False reads "nan" and "inf" as floats.
        record = msgspec.json.decode(envelope.trace, type=Record, strict=False)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{name} is damaged: {error}") from None
    if problem := broken_link(record):
        raise TraceError(f"{name} is damaged: {problem}")
    return record
