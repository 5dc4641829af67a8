"""Writing and reading a checkpoint's tensors: the master weights and the optimizer's state."""

import io
import pickle
import shutil
import threading
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from torch import Tensor

from tailrace.core.checkpoint import publish
from tailrace.core.errors import InputError, describe
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.bus import Link
from tailrace.training.parallel.mesh import Mesh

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
