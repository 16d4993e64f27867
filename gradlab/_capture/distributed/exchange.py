"""Passes small messages between ranks through their key-value store.

A collective would hang, or pair up with one of the user's, if a rank took another branch or was
not being watched. Here a missing rank costs one timeout.
"""

import itertools
import time
from typing import Any

import torch.distributed as dist

from gradlab._capture.torch_internals import default_store
from gradlab._support.stderr import filtered_stderr

_PATIENCE_SECONDS = 10.0
_CHUNK = 4 << 20  # the store refuses values of 8 MB
_numbers = itertools.count()


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Exchange:
    """One watch's messages to the other ranks. It owns its keys in the store, and deletes them."""

    def __init__(self) -> None:
        self.answered = True  # False once a rank has kept the others waiting in vain
        self._prefix: str | None = None
        self._host_gone = False
        self._round = 0
        self._posted: dict[str, int] = {}

    def post(self, topic: str, message: bytes) -> None:
        key = self._key(topic, world()[0])
        chunks = [message[start : start + _CHUNK] for start in range(0, len(message), _CHUNK)]
        for index, chunk in enumerate(chunks):
            self._call("set", f"{key}/{index}", chunk)
        self._call("set", key, str(len(chunks)))
        self._posted[topic] = len(chunks)

    def withdraw(self, topic: str) -> None:
        if topic in self._posted:
            key = self._key(topic, world()[0])
            for name in (key, *(f"{key}/{i}" for i in range(self._posted.pop(topic)))):
                self._call("delete_key", name)

    def read(self, topic: str, rank: int, wait: bool) -> bytes | None:
        key, deadline = self._key(topic, rank), time.monotonic() + _PATIENCE_SECONDS
        while not (ready := self._call("check", [key])):
            if ready is None or not (wait and self.answered):
                return None
            self.answered = time.monotonic() < deadline
            time.sleep(0.0005)
        chunks = [self._call("get", f"{key}/{i}") for i in range(int(self._call("get", key) or 0))]
        return b"".join(chunks) if chunks and None not in chunks else None

    def gather(self, message: bytes) -> list[bytes] | None:
        """Every rank's message for this round, or None if one is missing."""
        if not self.answered:
            return None
        self._round += 1
        # A rank that posted the last round has read the one before.
        self.withdraw(f"round{self._round - 2}")
        topic, (own, size) = f"round{self._round}", world()
        self.post(topic, message)
        messages = [message if r == own else self.read(topic, r, wait=True) for r in range(size)]
        return None if None in messages else [m for m in messages if m is not None]

    def _key(self, topic: str, rank: int) -> str:
        if self._prefix is None:
            self._prefix = f"gradlab/{next(_numbers)}"
        return f"{self._prefix}/{topic}/{rank}"

    def _call(self, method: str, *args: Any) -> Any:
        """The store is fetched each time: holding it would keep its port after the group ends."""
        if self._host_gone or not dist.is_initialized():
            return None
        # c10d logs a native stack trace when its host has gone, which is the host's news to tell.
        with filtered_stderr(lambda line: not self._host_gone):
            try:
                return getattr(default_store(), method)(*args)
            except (RuntimeError, ValueError):
                self._host_gone = True
                return None
