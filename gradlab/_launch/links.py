"""Connects the ranks of a user's launcher to rank 0, apart from the script's process group.

Plain sockets, which close when a peer dies and carry traces of any size. A line is one message.
"""

import ipaddress
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec

from gradlab._launch.messages import Ending, Message, Notice, Outcome
from gradlab._launch.place import job_name, meeting_address
from gradlab._launch.task import Announce

LOST = Ending("failed", "gradlab's process was killed or cut off")
_MEET_SECONDS = 120.0
_QUIET_SECONDS = 20.0  # of waiting for the other ranks to start, before saying so
_HELLO_SECONDS = 5.0
_SILENT_SECONDS = 20  # after which a machine that answers no keep-alive probe counts as lost
_HELLO_BYTES = 1024


class _Hello(msgspec.Struct):
    """The first line on a connection, by which rank 0 knows the caller."""

    rank: int
    token: str


class Link:
    """The connection to gradlab's process for another rank, and what that has said so far."""

    def __init__(self, rank: int, connection: socket.socket, announce: Announce) -> None:
        self.rank = rank
        self.outcome: Outcome | None = None
        self.signal = 0  # the one that its launcher sent it
        self.wants_stop = self.lost = False
        self.exit_code: int | None = None
        self._socket = connection
        connection.settimeout(None)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in (
            ("TCP_KEEPIDLE", 5),
            ("TCP_KEEPINTVL", 5),
            ("TCP_KEEPCNT", _SILENT_SECONDS // 5 - 1),
            ("TCP_USER_TIMEOUT", _SILENT_SECONDS * 1000),
        ):
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        threading.Thread(target=self._read, args=[announce], daemon=True).start()

    def send(self, message: Message) -> None:
        with suppress(OSError):  # `lost` tells of it
            _send(self._socket, message)

    def announce(self, notices: Sequence[Notice]) -> None:
        self.send(Message(notices=tuple(notices)))

    def _read(self, announce: Announce) -> None:
        with suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as lines:
            for line in lines:
                message = msgspec.json.decode(line, type=Message)
                announce(message.notices)
                self.signal = self.signal or message.interrupted
                self.wants_stop |= message.stop
                self.outcome = self.outcome or message.outcome
                self.exit_code = message.exit_code
        self.outcome = self.outcome or Outcome(self.rank, LOST)
        self.lost = True


def meet(rank: int, size: int, announce: Announce, tell: Callable[[str], None]) -> list[Link]:
    """Rank 0's links to all others, or another's link to rank 0. Empty if they cannot meet."""
    waiting = (
        f"gradlab: rank {rank} is waiting for the others, as its launcher says there are {size}"
    )
    notice = threading.Timer(_QUIET_SECONDS, tell, [waiting])
    notice.start()
    try:
        return [Link(*peer, announce) for peer in sorted(_connect(rank, size).items())]
    except (OSError, RuntimeError, ImportError) as error:  # the last two are torch's
        reason = str(error).partition("\n")[0]
        tell(f"gradlab: rank {rank} could not meet the others ({reason}), so it will report alone")
        return []
    finally:
        notice.cancel()


def _connect(rank: int, size: int) -> dict[int, socket.socket]:
    """The connections, by the rank at their other end.

    torchrun's agent holds MASTER_PORT, so rank 0 takes a free port and posts it in the agent's
    store. Under other launchers MASTER_PORT is free until the script starts, and is borrowed.
    """
    host, port = meeting_address()
    deadline = time.monotonic() + _MEET_SECONDS
    store = _agent_store(host, port)
    key = f"gradlab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    local = _is_loopback(host) or os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    if rank:
        posted, token = store.get(key).decode().split() if store else (port, job_name())
        address = "127.0.0.1" if local else host, int(posted)
        return {0: _join(address, _Hello(rank, token), deadline)}
    token = secrets.token_hex(16) if store else job_name()
    with _listen(local, 0 if store else port, size) as server:
        if store:
            store.set(key, f"{server.getsockname()[1]} {token}")
        peers = _accept(server, token, size, deadline)
    if store:
        store.delete_key(key)
    for peer in peers.values():
        _send(peer, Message())  # only now, when the port is free for the script
    return peers


def _agent_store(host: str, port: int) -> Any:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from torch.distributed import TCPStore

    return TCPStore(host, port, is_master=False, timeout=timedelta(seconds=_MEET_SECONDS))


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _listen(local: bool, port: int, size: int) -> socket.socket:
    """Listen on loopback if the job is local, and else on every interface, as torch does."""
    dual = not local and socket.has_dualstack_ipv6()
    return socket.create_server(
        ("127.0.0.1" if local else "", port),
        family=socket.AF_INET6 if dual else socket.AF_INET,
        dualstack_ipv6=dual,
        backlog=size,
    )


def _accept(
    server: socket.socket, token: str, size: int, deadline: float
) -> dict[int, socket.socket]:
    peers: dict[int, socket.socket] = {}
    server.settimeout(1)
    while len(peers) < size - 1:
        if time.monotonic() > deadline:
            for peer in peers.values():
                peer.close()
            raise TimeoutError(f"{len(peers) + 1} of {size} came in {_MEET_SECONDS:.0f} seconds")
        with suppress(OSError, msgspec.DecodeError), server.accept()[0] as caller:
            caller.settimeout(_HELLO_SECONDS)
            hello = msgspec.json.decode(_first_line(caller), type=_Hello)
            if (
                secrets.compare_digest(hello.token.encode(), token.encode())
                and 0 < hello.rank < size
            ):
                peers.setdefault(hello.rank, caller.dup())
    return peers


def _join(address: tuple[str, int], hello: _Hello, deadline: float) -> socket.socket:
    while True:
        try:
            connection = socket.create_connection(address, _HELLO_SECONDS)
            break
        except OSError:  # rank 0 may start later
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    with connection:
        connection.settimeout(_MEET_SECONDS)
        _send(connection, hello)
        _first_line(connection)
        return connection.dup()


def _send(connection: socket.socket, message: Message | _Hello) -> None:
    connection.sendall(msgspec.json.encode(message) + b"\n")


def _first_line(connection: socket.socket) -> bytes:
    """Read the peer's greeting without a buffer, so that what follows is left for the link."""
    with connection.makefile("rb", buffering=0) as stream:
        line = stream.readline(_HELLO_BYTES)
    if not (line.startswith(b"{") and line.endswith(b"}\n")):
        raise ConnectionError("the peer is not gradlab" if line else "the peer hung up")
    return line
