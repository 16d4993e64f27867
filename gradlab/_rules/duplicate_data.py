from collections.abc import Iterator

from gradlab._rules import DescribedRun, Finding, NotChecked, Rule, related
from gradlab._support.wording import counted
from gradlab._trace.events import Backward, Comparison
from gradlab._trace.progress import PeerInputs

_ENOUGH_PASSES = 3
_ENOUGH_ROUNDS = 2


def check(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    yield from _workers(run)
    yield from _ranks(run)


def _workers(run: DescribedRun) -> Iterator[Finding]:
    """Workers take turns, so each round of batches has one from each."""
    for site, loader in run.record.loaders.items():
        size, digests = max(loader.workers, 1), loader.digests
        rounds = [digests[start : start + size] for start in range(0, len(digests), size)]
        rounds = [batches for batches in rounds if len(batches) > 1]
        same = all(len(set(batches)) == 1 for batches in rounds)
        if loader.trains and same and len({batches[0] for batches in rounds}) >= _ENOUGH_ROUNDS:
            iterated = loader.iterated if loader.iterated != site else None
            yield Finding(
                message=f"the {size} workers of a DataLoader all give the same batches",
                help="each worker has a copy of the dataset, with any generator in it. Draw from"
                " torch's own generator, or seed yours from `get_worker_info().seed`. An"
                " `IterableDataset` must take its share by `get_worker_info().id`",
                site=site,
                label=f"starts {size} workers",
                related=related((iterated, "gets each batch again and again")),
                evidence=(
                    f"its first {sum(map(len, rounds))} batches hold only"
                    f" {len({batches[0] for batches in rounds})} different ones",
                ),
            )


def _ranks(run: DescribedRun) -> Iterator[Finding | NotChecked]:
    compared = [(b, b.peer_inputs) for b in run.backwards if b.peer_inputs is not None]
    if any(inputs.own != inputs.other for _, inputs in compared):
        return
    # The same constant on every rank is a smoke test, and has no other samples to miss.
    is_constant_data = len({inputs.own for _, inputs in compared}) < _ENOUGH_PASSES
    if is_constant_data:
        return
    if not _train_the_same_weights(run, *compared[0]):
        yield NotChecked(RULE.name, "two ranks had equal inputs, but no equal weights to compare")
        return
    backward, inputs = compared[0]
    loaded = inputs.loader is not None
    yield Finding(
        severity="warning" if loaded else "note",
        message="ranks with the same weights train on the same samples",
        help="give the DataLoader a `DistributedSampler`, or shard the dataset by rank"
        if loaded
        else "give each rank its own part of the data, or a seed of its own to draw it with",
        site=inputs.loader if loaded else backward.site,
        label="gives both ranks the same batches" if loaded else "repeats another rank's work",
        related=related((backward.site if loaded else None, "repeats another rank's work")),
        evidence=(
            f"ranks {run.record.rank} and {inputs.peer} had equal inputs in all"
            f" {counted(len(compared), 'pass')} that were compared",
        ),
        step=backward.step,
    )


def _train_the_same_weights(run: DescribedRun, backward: Backward, inputs: PeerInputs) -> bool:
    """Ranks that hold different parts of one model must share their batch."""
    with_peer = (event for event in run.events(Comparison) if event.peer == inputs.peer)
    alike = {p for event in with_peer for p in set(event.params).difference(event.apart_before)}
    trained = run.stepped.intersection(backward.reached)
    return bool(trained) and trained <= alike


RULE = Rule(
    name="duplicate-data",
    summary="data-parallel ranks, or a loader's workers, see the same samples",
    severity="warning",
    cause="""\
Every rank runs the whole script, so with one seed and no `DistributedSampler` all draw the same \
batches. Their average is then one rank's gradient, at the cost of them all.

Every DataLoader worker gets a copy of the dataset. torch reseeds its own generator in each, but \
not one that the dataset holds, and it does not split an `IterableDataset`. Each batch then comes \
once from every worker.""",
    wrong_fixes=("`shuffle=True`. With one seed, every rank shuffles alike.",),
    quiet_on="Ranks that take their own slice of a shared batch, constant data, and a "
    "tensor-parallel group, which must share its batch. Other ranks that hold different or sharded "
    "weights are not judged. Equal inputs that no DataLoader gave are only a note.",
    check=check,
    needs=("batches", "peer_inputs", "ranks", "order"),
)
