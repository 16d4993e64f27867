"""Saves what it takes to run one bad step again: its batch, the weights and the generators."""

import functools
import itertools
import random
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from gradlab._capture.context import Context
from gradlab._capture.distributed.exchange import world
from gradlab._capture.guard import is_device_error, without_warnings
from gradlab._capture.measure.tensors import is_in_memory
from gradlab._capture.patches import Around
from gradlab._capture.torch_internals import storage_of
from gradlab._support.files import draft_beside, strict_json
from gradlab._support.secrets import masked
from gradlab._support.stderr import say
from gradlab._support.wording import printable
from gradlab._trace.events import Backward
from gradlab._trace.progress import Dump

_MOST = {True: 2, False: 1}  # for spikes, and for gradients that are not finite


class Dumper:
    """Writes a folder for each of the first few bad passes, and lists them in the record.

    A pass is known to be bad only after its forward has drawn its random numbers. So it notes the
    generators at every moment that a forward pass may start from.
    """

    def __init__(self, context: Context, folder: Path) -> None:
        self._context, self._folder = context, folder
        self._saved: Counter[bool] = Counter()
        self.note_generators("when the watch began")
        context.feeds.on_fetch = lambda: self.note_generators("after the loader gave a batch")

    def note_generators(self, when: str) -> None:
        self._torch = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            states = torch.cuda.get_rng_state_all()  # a model need not be on the current device
            self._torch["cuda"] = states[torch.cuda.current_device()]
            self._torch |= {f"cuda:{index}": state.clone() for index, state in enumerate(states)}
        self._others = when, random.getstate(), np.random.get_state(legacy=False)

    def after_step(self) -> Around:
        yield
        self.note_generators("after the step before")

    def save(self, event: Backward, batch: Mapping[str, Tensor], finite: bool) -> None:
        """A dump that fails costs neither the training nor the watch."""
        self._saved[finite] += 1
        if self._saved[finite] > _MOST[finite]:
            return
        counter, (rank, size) = self._context.thread.loop.counter, world()
        step = event.step - bool(event.step and not counter.step_is_complete())
        name = f"step-{step}-rank-{rank}" if size > 1 else f"step-{step}"
        cause = f"{event.spike.of} spike" if finite and event.spike else "non-finite gradient"
        dump = Dump(str(self._folder / name), step, cause, has_batch=bool(batch))
        draft = draft_beside(self._folder / name)
        try:
            draft.mkdir(parents=True)
            self._write(draft, dump, event, batch)
            names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
            paths = map(self._folder.joinpath, names)
            dump.folder = str(draft.rename(next(path for path in paths if not path.exists())))
        except Exception as error:
            if is_device_error(error):
                raise
            dump.error = masked(str(error))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        self._context.record.dumps.append(dump)
        outcome = f"could not be saved: {dump.error}" if dump.error else f"is in {dump.folder}"
        say(printable(f"gradlab: step {step}, with its {cause}, {outcome}"))

    def _write(
        self, folder: Path, dump: Dump, event: Backward, batch: Mapping[str, Tensor]
    ) -> None:
        files: dict[str, Mapping[str, Any]]
        files = {"batch.safetensors": batch, "rng.safetensors": self._torch}
        for index, (name, tensors) in enumerate(self._weights().items()):
            file = f"weights-{index}-{re.sub(r'[^A-Za-z0-9_.]+', '_', name)[:64]}.safetensors"
            dump.models[name], files[file] = file, tensors
        left_out = {file: _save(tensors, folder / file) for file, tensors in files.items()}
        when, pythons, numpys = self._others
        facts = {
            "step": dump.step,
            "cause": dump.cause,
            "loss": event.value,
            "samples": [sample for given in event.batches for sample in given.samples],
            "weights": dump.models,
            "left_out": {file: names for file, names in left_out.items() if names},
            "rng": {"taken": when, "python": pythons, "numpy": numpys},
        }
        plain = msgspec.to_builtins(facts, enc_hook=lambda array: array.tolist())
        (folder / "step.json").write_text(strict_json(plain), encoding="utf-8")

    def _weights(self) -> dict[str, dict[str, Any]]:
        """Each model's `state_dict`, and under "" the parameters that belong to none.

        There are none if any is sharded: gathering it takes a collective, which would hang.
        """
        context = self._context
        context.update_names()
        params, modules = [*context.registry.params.items()], context.record.modules
        if any(t.sharded or t.engine_holds_grad or t.read_shards for _, t in params):
            return {}
        if any(info.type == "FullyShardedDataParallel" for info in modules.values()):
            return {}
        weights = {
            modules[key].name: nn.Module.state_dict(module)
            for module, key in context.registry.modules.items()
            if modules[key].holder is None
        }
        loose = {t.info.name: w for w, t in params if t.info.module is None and t.owned}
        return weights | ({"": loose} if loose else {})


def _save(tensors: Mapping[str, Any], path: Path) -> list[str]:
    """Gives the names of the tensors that could not be saved.

    safetensors refuses tensors that share memory, as tied weights do, so those are copied.
    """
    # Not at the top: the watch starts inside `import torch`, which may be safetensors' own.
    from safetensors.torch import save_file

    own, storages, left_out = {}, set(), []
    for name, tensor in _in_parts(tensors):
        if is_in_memory(tensor) and _can_save(tensor.dtype):
            # It would write the memory as it is, without a lazy conjugation or negation.
            dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
            own[name] = dense.to("cpu", copy=storage_of(dense) in storages).contiguous()
            storages.add(storage_of(dense))
        else:
            left_out.append(name)
    save_file(own, path)
    return left_out


def _in_parts(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """A complex tensor of a dtype that the format lacks becomes two real ones."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            continue
        if tensor.is_complex() and is_in_memory(tensor) and not _can_save(tensor.dtype):
            dense = tensor.detach().to_dense()
            yield from ((f"{name}.real", dense.real.clone()), (f"{name}.imag", dense.imag.clone()))
        else:
            yield name, tensor


@functools.cache
def _can_save(dtype: torch.dtype) -> bool:
    """That depends on the version of safetensors."""
    from safetensors.torch import save

    try:
        with without_warnings():
            save({"probe": torch.empty(1, dtype=dtype, device="cpu")})
    except Exception:  # its kind differs too
        return False
    return True
