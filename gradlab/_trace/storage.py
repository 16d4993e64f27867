"""Saves a record or a whole job as versioned JSON, and loads one back without trusting it."""

import os
import re
from array import array
from itertools import accumulate

import msgspec

from gradlab._support.files import strict_json, write_atomically
from gradlab._trace.integrity import broken_job
from gradlab._trace.migrations import from_format_1, mask_secrets
from gradlab._trace.record import Job, Record

FORMAT = "gradlab-trace"
VERSION = 3
MAX_BYTES = 512 * 2**20
MAX_NESTING = 32  # the format itself uses 10 levels

_ESCAPES = re.compile(r"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")
_LEVELS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


class TraceError(ValueError):
    """The file is not a trace that this gradlab can read."""


class _Envelope(msgspec.Struct):
    """The outside of a saved file, which is read before the trace in it."""

    format: str
    version: int
    trace: msgspec.Raw = msgspec.Raw(b"null")
    job: msgspec.Raw = msgspec.Raw(b"null")


def dumps(saved: Record | Job) -> str:
    job = saved if isinstance(saved, Job) else Job.of(saved)
    content = {"format": FORMAT, "version": VERSION, "trace": job.record}
    if job.whole:
        others = {number: own for number, own in job.records.items() if number != job.lead}
        content["job"] = msgspec.structs.replace(job, records=others)
    text = strict_json(msgspec.to_builtins(content))
    # A path or an argument that is not UTF-8 holds lone surrogates, which the decoder refuses.
    return _ESCAPES.sub(lambda match: match[1] or r"\ufffd", text) if r"\ud" in text else text


def loadable(saved: Record | Job, name: str) -> str:
    """`dumps`, unless `load` would refuse the result."""
    text = dumps(saved)
    if len(text) > MAX_BYTES:  # it is ASCII
        raise TraceError(
            f"{name} was not written, as it would be {_too_large()}:"
            " trace fewer steps in full, or do without tensors=True"
        )
    return text


def save(saved: Record | Job, path: str | os.PathLike[str]) -> None:
    write_atomically(path, loadable(saved, os.fspath(path)))


def load(path: str | os.PathLike[str]) -> Record:
    return load_job(path).record


def loads(data: bytes, name: str) -> Record:
    return _job_in(data, name).record


def load_job(path: str | os.PathLike[str]) -> Job:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise TraceError(f"{os.fspath(path)} is {_too_large()}")
        data = file.read((size or MAX_BYTES) + 1)  # a pipe has no size, and may have no end
    return _job_in(data, os.fspath(path))


def _job_in(data: bytes, name: str) -> Job:
    if len(data) > MAX_BYTES:
        raise TraceError(f"{name} is {_too_large()}")
    try:
        text = data.decode("utf-8-sig")
        if _too_deep(data):
            raise ValueError(f"it nests deeper than the limit of {MAX_NESTING} levels")
        envelope = msgspec.json.decode(text, type=_Envelope)
    except UnicodeDecodeError as error:
        raise TraceError(
            f"{name} is not a gradlab trace in UTF-8 ({error.reason} at byte {error.start}):"
            " if an editor or a shell saved it in another encoding, save it as UTF-8"
        ) from None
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
        if envelope.version == 1:
            from_format_1(record, envelope.trace)
        job: Job = msgspec.json.decode(envelope.job, type=Job | None, strict=False) or Job.of(
            record
        )
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise TraceError(f"{name} is damaged: {error}") from None
    job.records[job.lead] = record
    if problem := broken_job(job):
        raise TraceError(f"{name} is damaged: {problem}")
    if envelope.version < 3:
        mask_secrets(job)
    return job


def _too_large() -> str:
    return f"larger than the limit of {MAX_BYTES / 2**20:g} MiB for a trace"


def _too_deep(data: bytes) -> bool:
    """Counts the brackets outside strings, without parsing and without a Python loop."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_LEVELS, _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"?', b"", marks.replace(b'""', b""))
    return MAX_NESTING + 1 in accumulate(array("b", brackets))
