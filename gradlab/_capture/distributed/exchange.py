"""Passes small messages between ranks through their key-value store.

A collective would hang, or pair up with one of the user's, if a rank took another branch or was
not being watched. Here a missing rank costs one timeout.
"""

import itertools
import os
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import torch.distributed as dist

from gradlab._capture.torch_internals import default_store
from gradlab._support.stderr import filtered_stderr

Ranks = tuple[int, ...]
Message = TypeVar("Message")
Answer = TypeVar("Answer")

_PATIENCE_SECONDS = 10.0
_CHUNK = 4 << 20  # the store refuses values of 8 MB
_COUNT = 4  # the bytes that begin a message, and count its chunks
_numbers = itertools.count()


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def all_ranks() -> Ranks:
    return tuple(range(world()[1]))


class Exchange:
    """One watch's messages to the other ranks. It owns its keys in the store, and deletes them."""

    def __init__(self) -> None:
        self.answered = True  # False once a rank has kept the others waiting in vain
        self.replicas: Ranks = ()  # those that DDP keeps alike with this one, if any
        self.stages: tuple[int, ...] = ()  # those of a pipeline that this rank runs
        self._prefix: str | None = None
        self._host_gone = False
        self._rounds: Counter[Ranks] = Counter()
        self._posted: dict[str, int] = {}  # how many chunks each topic has

    def peer(self) -> int:
        """The rank to compare this one with."""
        rank, size = world()
        ranks = self.replicas if len(self.replicas) > 1 else range(size)
        return next((other for other in sorted(ranks) if other > rank), min(ranks))

    def post(self, topic: str, message: bytes) -> None:
        key = self._key(topic, world()[0])
        first, *rest = [message[at : at + _CHUNK] for at in range(0, len(message) or 1, _CHUNK)]
        for index, chunk in enumerate(rest):
            self._call("set", f"{key}/{index}", chunk)
        self._call("set", key, len(rest).to_bytes(_COUNT) + first)
        self._posted[topic] = len(rest)

    def withdraw(self, topic: str) -> None:
        if topic in self._posted:
            key = self._key(topic, world()[0])
            for name in (key, *(f"{key}/{i}" for i in range(self._posted.pop(topic)))):
                self._call("delete_key", name)

    def read(self, topic: str, rank: int, wait: bool) -> bytes | None:
        key = self._key(topic, rank)
        return self._get(key) if self._are_posted([key], wait) else None

    def combine(
        self,
        ranks: Ranks,
        own: Message,
        kinds: tuple[Any, Any],
        join: Callable[[list[Message]], Answer],
    ) -> Answer | None:
        """What `join` makes of a message from each of these ranks, or None if one is missing.

        `kinds` are the types of a message and of the answer. Only one rank reads the messages, so
        that traffic grows in proportion to the ranks. It is the last: the first may host the
        store, which must not end before the answer is there.
        """
        if len(ranks) == 1:
            return join([own])
        if not self.answered:
            return None
        self._rounds[ranks] += 1
        group, number = zlib.crc32(repr(ranks).encode()), self._rounds[ranks]
        topic = f"{group}/{number}"
        self.withdraw(f"{group}/{number - 2}")  # whoever joined the last round has read this one
        if world()[0] != ranks[-1]:
            self.post(topic, msgspec.msgpack.encode(own))
            sent = self.read(topic, ranks[-1], wait=True)
            return None if sent is None else msgspec.msgpack.decode(sent, type=kinds[1] | None)
        keys = [self._key(topic, rank) for rank in ranks[:-1]]
        if not self._are_posted(keys, wait=True) or None in (others := [*map(self._get, keys)]):
            return None
        answer = join([*(msgspec.msgpack.decode(m, type=kinds[0]) for m in others if m), own])
        self.post(topic, msgspec.msgpack.encode(answer))
        return answer

    def _are_posted(self, keys: list[str], wait: bool) -> bool:
        began = time.monotonic()
        while not (ready := self._call("check", keys)):
            if ready is None or not (wait and self.answered):
                return False
            self.answered = (waited := time.monotonic() - began) < _PATIENCE_SECONDS
            time.sleep(min(max(0.0005, waited / 16), 0.005))
        return True

    def _get(self, key: str) -> bytes | None:
        if (first := self._call("get", key)) is None:
            return None
        rest = [self._call("get", f"{key}/{i}") for i in range(int.from_bytes(first[:_COUNT]))]
        return None if None in rest else b"".join([first[_COUNT:], *rest])

    def _key(self, topic: str, rank: int) -> str:
        if self._prefix is None:  # torchrun's store outlasts an attempt that failed
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
            self._prefix = f"gradlab/{attempt}/{next(_numbers)}"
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
