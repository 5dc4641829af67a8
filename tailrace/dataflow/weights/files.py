"""The file transport: each version is a folder of safetensors in the run directory."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from tailrace.core.errors import FatalError, RunError, describe
from tailrace.core.plan import Launch, ModelPlan
from tailrace.core.records import FileSource, WeightLayout, WeightUpdate
from tailrace.core.rundir import RunDir, unpublished
from tailrace.dataflow import messages as m
from tailrace.dataflow.weights.download import delta_name, make_delta
from tailrace.dataflow.weights.flat import FlatWeights, announced_buckets, as_in_checkpoint
from tailrace.models.config import load_config
from tailrace.models.lora import adapter_config


class FileSender:
    """Writes each version, with a delta for remote workers, and removes the version before."""

    def __init__(self, launch: Launch, order: m.Send) -> None:
        plan, self._engines, self._root = launch.plan, order.engines, RunDir(launch.run_dir).weights
        lora = plan.lora if plan.sends_adapter else None
        self._config = adapter_config(lora, plan.model.folder) if lora else config_of(plan.model)
        # Only an engine that was added during the run can be on another host.
        self._may_be_remote = max(order.engines) >= len(plan.engines)

    def offer(self, version: int, weights: FlatWeights) -> dict[int, FileSource]:
        folder = self._root / f"version-{version}"
        if not folder.exists():
            sparse = self._may_be_remote and weights.layout.dtype != "float32"
            base = next(self._root.glob("version-*"), None) if sparse else None
            self._remove_all_but(base)
            write_weights(weights, folder, self._config)
            if base:
                old, new = (_weights_file(each, weights.layout) for each in (base, folder))
                with contextlib.suppress(OSError):  # Without a delta they read the whole file.
                    if delta := make_delta(old, new):
                        (folder / delta_name(new.name, base)).write_bytes(delta)
                self._remove_all_but(folder)
        return dict.fromkeys(self._engines, FileSource(str(folder)))

    def send(self, weights: FlatWeights) -> None:
        """Does nothing, since `offer` has written the file."""

    def _remove_all_but(self, kept: Path | None) -> None:
        # The coordinator orders a send only when no engine will read an older version again.
        for folder in set(self._root.glob("*")) - {kept}:
            shutil.rmtree(folder, ignore_errors=True)


class FileReceiver:
    def receive(self, source: FileSource, into: FlatWeights, timeout_s: float) -> None:
        with _opened(source.path, into.layout) as file:
            for name, view in as_in_checkpoint(into.tensors, into.layout).items():
                view.copy_(file.get_tensor(name))


def config_of(model: ModelPlan) -> Any:
    """The `transformers` config to save beside whole weights."""
    config = load_config(model.folder, model.overrides)
    config.dtype = model.dtype
    return config


def write_weights(weights: FlatWeights, folder: Path, config: Any = None) -> None:
    """Writes the folder, with `config`, the model's or the adapter's, beside the weights."""
    partial = unpublished(folder)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        partial.mkdir(parents=True, exist_ok=True)
        tensors = as_in_checkpoint(weights.tensors, weights.layout)
        save_file(tensors, _weights_file(partial, weights.layout), {"format": "pt"})
        if config is not None:
            config.save_pretrained(str(partial))
        partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise FatalError(f"cannot write {folder}: {describe(error)}") from error


def write_update(version: int, weights: FlatWeights, folder: Path, config: Any) -> WeightUpdate:
    """Writes the weights, and returns the update that gives them to an engine without a sender."""
    write_weights(weights, folder, config)
    return WeightUpdate(version, weights.layout, weights.checksum(), FileSource(str(folder)))


def check_weights(folder: str, layout: WeightLayout) -> None:
    """Raises unless the folder has every tensor. A server would skip a missing one, or crash."""
    with _opened(folder, layout) as file:
        found = set(file.keys())
    wanted = {name for names, _ in announced_buckets(layout) for name in names}
    if odd := sorted(found ^ wanted):
        raise RunError(f"{folder} {'lacks' if odd[0] in wanted else 'has a stray'} tensor {odd[0]}")


@contextlib.contextmanager
def _opened(folder: str, layout: WeightLayout) -> Iterator[Any]:
    try:
        with safe_open(_weights_file(Path(folder), layout), framework="pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot read {folder}: {describe(error)}") from error


def _weights_file(folder: Path, layout: WeightLayout) -> Path:
    is_adapter = all(".lora_" in each.name for each in layout.tensors)
    return folder / ("adapter_model.safetensors" if is_adapter else "model.safetensors")


def write_noise_adapter(original: str, folder: Path) -> None:
    """Writes a random adapter of the same shape as `original`, which wrecks the model's answers."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    path, generator = folder / "adapter_model.safetensors", torch.Generator().manual_seed(0)
    noise = {
        name: torch.randn(each.shape, generator=generator).to(each.dtype) / 4
        for name, each in load_file(Path(original, path.name)).items()
    }
    save_file(noise, path, {"format": "pt"})
