"""What the trainer writes: a checkpoint's tensors, exported models, and samples."""

import io
import json
import pickle
import shutil
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from msgspec.structs import asdict
from torch import Tensor

from tailrace.core.checkpoint import publish
from tailrace.core.errors import InputError, describe
from tailrace.core.plan import PolicyPlan
from tailrace.core.records import Group
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link
from tailrace.dataflow.weights.flat import layout_of
from tailrace.dataflow.weights.folders import (
    ADAPTER_FILE,
    SHARD_BYTES,
    model_files,
    write_files,
    write_tensors,
)
from tailrace.models.config import generation_settings
from tailrace.models.hub import ADAPTER_ORIGIN
from tailrace.models.lora import adapter_config, is_transposed
from tailrace.models.published import origin_of, published
from tailrace.training.mesh import Mesh
from tailrace.training.network import Network

dcp: Any = torch.distributed.checkpoint
warnings.filterwarnings("ignore", "torch.distributed is disabled")
_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "StorageMeta", "MetadataIndex", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class Saver:
    """Writes checkpoints in the background.

    On rank 0 a thread adds the coordinator's snapshot, which it reads over `link`, and then
    reports `Saved`.
    """

    def __init__(self, run_dir: RunDir, mesh: Mesh, keep: int, link: Link) -> None:
        self._run_dir, self._mesh, self._keep, self._link = run_dir, mesh, keep, link

    def save(self, tensors: Mapping[str, Tensor], folder: Path, healthy: bool) -> None:
        """Starts a save, and returns once the tensors are on the host. Every rank must call it."""
        group, partial = self._mesh.background, unpublished(folder)
        try:
            written = dcp.async_save(
                dict(tensors), checkpoint_id=partial, process_group=group, no_dist=not group
            )
        except OSError as error:
            self._fail(folder, error)
            return
        if self._mesh.rank == 0:
            arguments = written, folder, healthy
            threading.Thread(target=self._publish, args=arguments, daemon=True).start()

    def _publish(self, written: Any, folder: Path, healthy: bool) -> None:
        try:
            written.result()
            publish(self._run_dir, folder, iter(self._next_part, b""), self._keep, healthy)
        except (Exception, dcp.CheckpointException) as error:  # The coordinator ends the run.
            self._fail(folder, error)
        else:
            self._link.send(m.Saved())

    def _next_part(self) -> bytes:
        self._link.send(m.ReadState())
        part = self._link.receive()
        assert isinstance(part, m.Part)
        return part.data

    def _fail(self, folder: Path, error: BaseException) -> None:
        free = shutil.disk_usage(self._run_dir.path).free
        cause = "the disk is full" if free < 1 << 20 else describe(_cause(error))[:200]
        shutil.rmtree(unpublished(folder), ignore_errors=True)
        self._link.send(m.Saved(f"cannot write the checkpoint {folder}: {cause}"))


def load(tensors: Mapping[str, Tensor], folder: str, mesh: Mesh) -> None:
    """Fills the tensors, however they were sharded when they were saved."""
    reader = _Reader(folder)
    saved = reader.read_metadata().state_dict_metadata
    for name, tensor in tensors.items():
        if name not in saved or saved[name].size != tensor.shape:
            raise InputError(
                f"the checkpoint {folder} is of another model.name or [lora]: "
                f"it has no {name} of shape {tuple(tensor.shape)}"
            )
    group = mesh.background
    dcp.load(dict(tensors), storage_reader=reader, process_group=group, no_dist=not group)


def _cause(error: BaseException) -> BaseException:
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return error.__context__ if isinstance(error.__context__, OSError) else error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise InputError(f"a checkpoint's index names {module}.{name}, which is not loaded")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):  # type: ignore[misc]
    """Reads a checkpoint whose pickled index is untrusted: only plain records are loaded."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return _MetadataUnpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()


class Exporter:
    """Writes the current weights as a model like the source, or as a LoRA adapter over it."""

    def __init__(self, network: Network, plan: PolicyPlan) -> None:
        model, dtype, source = plan.recipe.model, plan.recipe.run.export_dtype, plan.model
        self._network, self._dtype, origin = network, getattr(torch, dtype), origin_of(source)
        # An adapter names its base model, which must load as it is: no overrides, and no adapter.
        is_plain = not source.overrides and not Path(source.folder, ADAPTER_ORIGIN).exists()
        self._merged = not plan.lora or plan.recipe.lora.merge_exports or not is_plain
        tensors = network.tensors(self._merged)
        self._published = published(layout_of(tensors, dtype, origin if self._merged else None))
        self._files = model_files(origin, dtype, model.chat_template)
        settings = generation_settings(source.folder)
        settings.pop("_from_model_config", None)
        if stops := list(source.stop_ids):
            settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        self._files["generation_config.json"] = json.dumps(settings, indent=2).encode() + b"\n"
        if not self._merged:
            del self._files["config.json"]
            assert network.lora
            self._adapter = adapter_config(
                network.lora, model.name, is_transposed(network.decoder.model)
            )
            # The hub's cache names a folder by its commit, which unlike a branch cannot move.
            self._adapter.revision = model.revision and Path(source.folder).name

    def write(self, folder: Path | None) -> None:
        """Writes an export. Every rank must call it, and only one may give a folder."""
        whole = self._network.weights(self._merged, torch.float32)
        if folder is None:
            deque(whole, maxlen=0)
            return
        shutil.rmtree(folder, ignore_errors=True)
        write_files(folder, self._files)
        live = ((name, each.to("cpu", self._dtype)) for name, each in whole)
        if self._merged:
            write_tensors(folder, self._published, live, shard_bytes=SHARD_BYTES)
        else:
            self._adapter.save_pretrained(str(folder))
            write_tensors(folder, self._published, live, ADAPTER_FILE)


def sample_lines(step: int, groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    """The lines of `samples.jsonl`: one for each trained trajectory."""
    for group in groups:
        for number, episode in enumerate(group.episodes):
            if episode.outcome is None or episode.reward is None:
                continue
            for trajectory in (each for each in episode.trajectories if each.segments):
                images = [asdict(each) for each in trajectory.all_images()]
                yield {
                    "step": step,
                    "group": group.id,
                    "episode": number,
                    "row": group.row,
                    "prompt_ids": trajectory.prompt.ids(),
                    "tokens": trajectory.tokens(),
                    "logprobs": trajectory.logprobs(),
                    "versions": trajectory.versions(),
                    "reward": episode.reward,
                    "finished": episode.outcome.finished,
                    **({"images": images} if images else {}),
                }
