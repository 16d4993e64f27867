"""Sees the ranks of a job through to one report.

Each rank's script runs in a child process. So it really exits when it ends, and its peers notice
as they would unwatched, while its keeper lives on to tell what became of it.
"""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gradlab._cli.check_report import Request, report_ranks
from gradlab._cli.ending import Ending, Outcome
from gradlab._cli.launch import environments
from gradlab._cli.live import Herald
from gradlab._cli.processes.keeper import STOP_SECONDS, Keeper
from gradlab._cli.processes.links import Link, Message, meet
from gradlab._cli.processes.settings import Settings

# How long the other ranks get to end by themselves, after one has ended in this way.
_PATIENCE = {"failed": 3.0, "signal": 3.0, "stopped": 3.0, "limit": 15.0}
_ANSWER_SECONDS = STOP_SECONDS + 7  # from the request to stop, until a rank is given up
_QUIET_SECONDS = 20.0  # of waiting for the other ranks to start, before saying so
_TICK = 0.02
_LOST = Ending("failed", "gradlab's process was killed or cut off")


def check_local(request: Request, program: Sequence[str], settings: Settings, size: int) -> int:
    with _running(program, settings, environments(size)) as (keepers, signals):
        outcomes = _gather(keepers, {}, signals)
        return report_ranks(request, outcomes, size, _interruption(signals))


def check_launched(
    request: Request, program: Sequence[str], settings: Settings, rank: int, size: int
) -> int:
    """Be one rank under the user's launcher. Every rank exits with the report's code."""
    waiting = f"rank {rank} is waiting for the others, as WORLD_SIZE is {size}"
    notice = threading.Timer(_QUIET_SECONDS, _tell, [waiting])
    notice.start()
    try:
        links = meet(rank, size)
    except OSError as error:
        links = {}
        _tell(f"rank {rank} could not meet the others ({error}), so it will report alone")
    finally:
        notice.cancel()
    with _running(program, settings, [os.environ]) as (keepers, signals):
        if rank and links:
            outcome, status = _follow(keepers[0], links[0], signals)
            if status is not None:
                return status
            _tell(f"rank 0 sent no report, so rank {rank} reports alone")
            outcomes, links = [Outcome(0, _LOST), outcome], {}
        else:
            outcomes = _gather(keepers, links, signals)
        if rank:  # the files are rank 0's to write, and the disk may be shared
            request = replace(request, json=None, save=None, html=None)
        status = report_ranks(request, outcomes, size, _interruption(signals))
        for link in links.values():
            link.send(Message(status=status))
        return status


def _gather(keepers: list[Keeper], links: dict[int, Link], signals: list[int]) -> list[Outcome]:
    outcomes: dict[int, Outcome] = {}
    ranks = sorted([*(keeper.rank for keeper in keepers), *links])
    stop_at, give_up_at = math.inf, math.inf
    herald = Herald()
    while len(outcomes) < len(ranks) and (now := time.monotonic()) < give_up_at:
        for keeper in keepers:
            herald.announce(keeper.notices())
            if keeper.rank not in outcomes and (outcome := keeper.poll()):
                outcomes[keeper.rank] = outcome
        for rank, link in links.items():
            message = link.take()
            herald.announce(message.notices)
            if message.interrupted and not signals:
                signals.append(message.interrupted)
            if message.outcome or link.lost:
                outcomes.setdefault(rank, message.outcome or Outcome(rank, _LOST))
        for outcome in outcomes.values():
            stop_at = min(stop_at, now + _PATIENCE.get(outcome.ending.kind, math.inf))
        if (signals or now > stop_at) and give_up_at == math.inf:
            give_up_at = now + _ANSWER_SECONDS
            for keeper in keepers:
                keeper.stop()
            for link in links.values():
                link.send(Message(stop=True))
        time.sleep(_TICK)
    return [outcomes.get(rank) or Outcome(rank, Ending("stopped")) for rank in ranks]


def _follow(keeper: Keeper, link: Link, signals: list[int]) -> tuple[Outcome, int | None]:
    """This rank's outcome, and rank 0's exit code unless it was lost.

    Exiting before the report is out would make the launcher kill rank 0.
    """
    outcome = None
    give_up_at = math.inf
    while time.monotonic() < give_up_at and not (link.lost and outcome):
        if signals and give_up_at == math.inf:
            give_up_at = time.monotonic() + _ANSWER_SECONDS + 5
            link.send(Message(interrupted=signals[0]))
        message = link.take()
        if message.status is not None:
            return outcome or Outcome(keeper.rank, Ending("stopped")), message.status
        if message.stop or link.lost or signals:
            keeper.stop()
        if notices := keeper.notices():
            link.send(Message(notices=tuple(notices)))
        if outcome is None and (outcome := keeper.poll()):
            link.send(Message(outcome))
        time.sleep(_TICK)
    return outcome or Outcome(keeper.rank, Ending("stopped")), None


@contextmanager
def _running(
    program: Sequence[str], settings: Settings, envs: Sequence[Mapping[str, str]]
) -> Iterator[tuple[list[Keeper], list[int]]]:
    """The started ranks, and a list that receives each signal to stop."""
    keepers: list[Keeper] = []
    signals: list[int] = []

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in signals:
            raise KeyboardInterrupt  # the second Ctrl-C waits for nothing
        signals.append(number)

    def forward(number: int, frame: object) -> None:
        for keeper in keepers:
            keeper.forward(number)

    handlers = dict.fromkeys(("SIGINT", "SIGTERM", "SIGHUP"), note)
    handlers |= dict.fromkeys(("SIGUSR1", "SIGUSR2"), forward)  # a scheduler's notice to save
    with ExitStack() as stack:
        for name, handler in handlers.items():
            number = getattr(signal, name, None)
            if number and signal.getsignal(number) is not signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        for env in envs:
            keepers.append(Keeper(program, settings, env, stdin=not keepers))
            stack.callback(keepers[-1].close)
        yield keepers, signals


def _interruption(signals: list[int]) -> Ending | None:
    if not signals:
        return None
    number = signal.Signals(signals[0])
    return Ending("signal", f"by {'Ctrl-C' if number == signal.SIGINT else number.name}", number)


def _tell(text: str) -> None:
    print(f"gradlab: {text}", file=sys.stderr)
