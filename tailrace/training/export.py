"""What the trainer writes: a checkpoint's tensors, exported models, and samples."""

import io
import json
import pickle
import shutil
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from tailrace.core.checkpoint import publish
from tailrace.core.errors import InputError, describe
from tailrace.core.plan import PolicyPlan
from tailrace.core.records import Group
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link
from tailrace.models.config import generation_settings
from tailrace.models.hub import ADAPTER_ORIGIN
from tailrace.models.lora import adapter_config, is_transposed
from tailrace.models.tokenizer import Tokenizer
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
    """Writes the current weights as a model or a LoRA adapter, with the tokenizer."""

    def __init__(self, network: Network, plan: PolicyPlan) -> None:
        self._network, self._model, self._plan = network, network.decoder.model, plan.model
        self._dtype = plan.recipe.run.export_dtype
        self._base = plan.recipe.model.name
        # An adapter names its base model, which must load as it is: no overrides, and no adapter.
        is_plain = not plan.model.overrides and not Path(plan.model.folder, ADAPTER_ORIGIN).exists()
        self._merged = not plan.lora or plan.recipe.lora.merge_exports or not is_plain
        self._tokenizer = Tokenizer.of(plan.recipe, plan.model.folder)
        # transformers loads generation configs that it refuses to save, so ours is written below.
        self._model.generation_config = GenerationConfig()

    def write(self, folder: Path | None) -> None:
        """Writes an export. Every rank must call it, and only one may give a folder."""
        whole = self._network.weights(self._merged, torch.float32)
        tensors = {
            name: each.to("cpu", getattr(torch, self._dtype)) for name, each in whole if folder
        }
        if folder is None:
            return
        shutil.rmtree(folder, ignore_errors=True)
        if self._merged:
            buffers = self._network.decoder.adapter.stored_buffers(self._model)
            saved = {name: each.cpu() for name, each in buffers.items()}
            self._model.save_pretrained(folder, state_dict=tensors | saved)
            # That wrote the precision of the live model, not of the export.
            config = json.loads((folder / "config.json").read_bytes()) | {"dtype": self._dtype}
            (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        else:
            assert self._network.lora
            config = adapter_config(self._network.lora, self._base, is_transposed(self._model))
            config.save_pretrained(str(folder))
            save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        self._tokenizer.inner.save_pretrained(folder)
        settings = generation_settings(self._plan.folder)
        settings.pop("_from_model_config", None)
        if stops := list(self._plan.stop_ids):
            settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
        (folder / "generation_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def sample_lines(step: int, groups: Iterable[Group]) -> Iterator[dict[str, Any]]:
    """The lines of `samples.jsonl`: one for each trained trajectory."""
    for group in groups:
        for number, episode in enumerate(group.episodes):
            if episode.outcome is None or episode.reward is None:
                continue
            for trajectory in (each for each in episode.trajectories if each.segments):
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
                }
