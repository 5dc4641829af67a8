"""Loading a model into shards, so that each rank reads and holds only its own part.

`transformers` builds the model on the meta device, and checks it against the files. Its own way to
fill shards is not used: that cuts each tensor before converting it, which gives the wrong rows
where tensors are joined or split along their first dimension.
"""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as rules
from transformers.modeling_utils import load_state_dict

from tailrace.core.plan import ModelPlan
from tailrace.models.adapter import ModelAdapter
from tailrace.models.decoder import load_model
from tailrace.models.hub import weight_files
from tailrace.models.lora import published_name
from tailrace.models.published import Link, links_of
from tailrace.training.parallel.sharding import Root, local

_BLOCK_VALUES = 1 << 21
"""About how many values are read and converted at a time."""


class ShardLoader:
    """Loads a model in two steps, between which the caller shards it: `build`, and `fill`."""

    def build(self, adapter: ModelAdapter, plan: ModelPlan, dtype: str | None) -> Any:
        """What `load_model` gives, but with the parameters on the meta device."""
        model = self._model = load_model(adapter, plan, dtype, device_map="meta", use_kernels=False)
        self._files = _Files(Path(plan.folder))
        self._links = {n: each for each in links_of(model, self._files.tensors) for n in each.live}
        tensors = model.state_dict(keep_vars=True)
        stored = {id(each): name for name, each in tensors.items() if name in self._links}
        if any(id(each) not in stored for each in tensors.values()):
            # A few classes make up a tensor that is missing, or take it from a file of their own.
            return load_model(adapter, plan, dtype)
        self._stored_as = {name: stored[id(each)] for name, each in tensors.items()}
        """A tied weight may be stored under only one of its names."""
        self._tie_equal_copies()
        self._make_buffers()
        return model

    def fill(self, root: Root, device: torch.device) -> None:
        """Gives each shard that is on the meta device its memory on `device`, and its values."""
        hollow = [name for name, each in root.model.named_parameters() if each.is_meta]
        if not hollow:
            return
        # Not `to_empty`, which would also wipe the buffers and a LoRA adapter.
        unit: Any = root
        unit._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each)
        for name in hollow:
            whole = self._model.get_parameter(name).detach()
            shard, ranks = local(whole), whole.device_mesh
            # FSDP cuts along the first dimension, and the last shards may be short or empty.
            first = ranks.get_local_rank() * math.ceil(len(whole) / ranks.size())
            for block in self._read(published_name(name), whole, range(first, first + len(shard))):
                shard[: len(block)], shard = block, shard[len(block) :]

    def _tie_equal_copies(self) -> None:
        """Files may hold both of two tied weights. `transformers` ties those if they are equal."""
        for copy, original in self._model.all_tied_weights_keys.items():
            first, second = map(self._model.get_parameter_or_buffer, (original, copy))
            if first is second or first.shape != second.shape:
                continue
            both = (self._read(name, first, range(len(first))) for name in (original, copy))
            if all(map(torch.equal, *both)):
                self._set(copy, first)

    def _make_buffers(self) -> None:
        """Buffers are not sharded. Those that are not stored, such as rotary ones, are computed."""
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        for name in buffers.keys() - self._stored_as.keys():
            self._set(name, torch.empty_like(buffers[name], device="cpu"))
        for module in self._model.modules():
            module._is_hf_initialized = False
        self._model.initialize_weights()
        for name in buffers.keys() & self._stored_as.keys():
            self._set(name, self._whole(self._stored_as[name]).to(buffers[name].dtype, copy=True))

    def _set(self, name: str, tensor: Tensor) -> None:
        owner, _, own_name = name.rpartition(".")
        setattr(self._model.get_submodule(owner), own_name, tensor)

    def _read(self, name: str, like: Tensor, rows: range) -> Iterator[Tensor]:
        """These rows of one of the model's tensors, block after block, in the dtype of `like`."""
        name = self._stored_as[name]
        step = max(1, _BLOCK_VALUES // max(1, like.shape[1:].numel()))
        whole = None
        for start in rows[::step]:
            block = slice(start, min(start + step, rows.stop))
            if (values := self._rows(name, like.shape, block)) is None:
                whole = self._whole(name) if whole is None else whole
                values = whole[block]
            yield values.to(like.dtype)

    def _whole(self, name: str) -> Tensor:
        return self._links[name].load(self._model, self._files.read)[name]

    def _rows(self, name: str, shape: torch.Size, rows: slice) -> Tensor | None:
        """Makes some rows from only those parts of the files, unless the conversion mixes rows."""
        link, read = self._links[name], partial(self._files.read, rows=rows)
        steps = link.converter.operations if link.converter else []
        source = self._files.tensors[link.names()[0]]
        match steps:
            case [rules.Transpose(check_dims=True)] if source.shape == shape:
                return read(link.names()[0])  # It is stored the right way round.
            case [rules.MergeModulelist(dim=0), *others] if all(map(_keeps_rows, others)):
                # Each row is an expert, with tensors of its own.
                own = {pattern: names[rows] for pattern, names in link.stored.items()}
                return Link(link.live, link.converter, own).load(self._model, self._files.read)[
                    name
                ]
            case [rules.Concatenate(dim=0)]:
                start, parts = 0, []
                for each in (
                    n for p in link.converter.source_patterns for n in link.stored.get(p, ())
                ):
                    own_rows = slice(max(0, rows.start - start), max(0, rows.stop - start))
                    parts.append(self._files.read(each, own_rows))
                    start += len(self._files.tensors[each])
                return torch.cat(parts)
            case _ if all(map(_keeps_rows, steps)):
                return link.load(self._model, read)[name]
        return None


def _keeps_rows(step: Any) -> bool:
    """Whether a step of a conversion makes each row from the same row of its inputs alone."""
    if isinstance(step, rules.Transpose):
        return bool(min(step.dim0, step.dim1) > 0)
    return isinstance(step, rules.Concatenate | rules.Chunk | rules.Interleave) and step.dim > 0


class _Files:
    """Reads rows of a model's stored tensors.

    The safetensors library would read a whole tensor for any part of it, or else map the file,
    whose pages would then stay in this process.
    """

    def __init__(self, folder: Path) -> None:
        self.tensors: dict[str, Tensor] = {}
        """On the meta device; those of a pickled file are mapped into memory instead."""
        self._places: dict[str, tuple[Path, int]] = {}
        for path in weight_files(folder):
            if path.suffix != ".safetensors":
                self.tensors |= load_state_dict(path)
                continue
            self.tensors |= (tensors := load_state_dict(path, "meta"))
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                start = file.tell()
            self._places |= {n: (path, start + header[n]["data_offsets"][0]) for n in tensors}

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        part = self.tensors[name][rows] if rows else self.tensors[name]
        if not part.is_meta:
            return part
        values, (path, start) = torch.empty_like(part, device="cpu"), self._places[name]
        with path.open("rb") as file:
            file.seek(start + int(part.storage_offset()) * part.itemsize)
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError(f"{path} ends within the tensor {name}")
        return values
