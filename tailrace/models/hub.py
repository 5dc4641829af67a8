"""Finding a model's folder: as given, in the hub's cache, or by download. Needs no torch."""

import hashlib
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from tailrace.core.errors import InputError, describe
from tailrace.core.rundir import read_json

_METADATA = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.*"
ADAPTER_ORIGIN = "merged-from"
"""The file, in the folder of a merged model, that holds the path of its LoRA adapter."""
MERGED_KEPT_S = 30 * 86_400


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def find_model(name: str, key: str = "model.name", with_weights: bool = True) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded.

    `with_weights` refuses a folder of the user's that has none. For a LoRA adapter the result is
    a folder in the cache, where `merge_adapter` will put the weights.
    """
    if not Path(name).is_absolute():
        folder = _snapshot(key, name, _METADATA, _has_metadata)
        if (folder / "config.json").is_file() or not _is_adapter(folder):
            return folder
        name = str(_snapshot(key, name, [*_METADATA, _ADAPTER_WEIGHTS], _has_metadata))
    folder = Path(name)
    if _is_adapter(folder):
        return _merged_folder(folder, key, with_weights)
    if not folder.is_dir():
        raise InputError(f"{key}: {folder} is not a folder")
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {folder} has no config.json")
    if with_weights and not _has_weights(folder):
        raise InputError(f"{key}: {folder} has no model.safetensors, or lacks a shard of it")
    return folder


def find_weights(name: str, key: str = "model.name") -> Path:
    """Like `find_model`, but downloads the weights too. An adapter's folder may be unmerged."""
    folder = find_model(name, key)
    if (folder / ADAPTER_ORIGIN).exists():
        find_weights(adapter_base(Path((folder / ADAPTER_ORIGIN).read_text())), key)
        return find_model(name, key)  # Its name depends on the base's weights.
    if Path(name).is_absolute():
        return folder
    for pattern in _WEIGHTS.values():
        if _has_weights(folder := _snapshot(key, name, [*_METADATA, pattern], _has_weights)):
            return folder
    raise InputError(f"{key}: {name} has no weights that transformers can load")


def is_unmerged(folder: Path) -> bool:
    return (folder / ADAPTER_ORIGIN).exists() and not _has_weights(folder)


def adapter_base(folder: Path) -> str:
    """The name of the model that an adapter was trained over."""
    name = read_json(folder / _ADAPTER_CONFIG, dict).get("base_model_name_or_path")
    if not isinstance(name, str):
        raise InputError(f"{folder / _ADAPTER_CONFIG} names no base_model_name_or_path")
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def fingerprint(folder: Path) -> int:
    """Tells models apart by samples of their weight files, without reading those whole."""
    if (folder / ADAPTER_ORIGIN).exists():
        return int(folder.name[-8:], 16)
    checksum = 0
    for path in sorted(each for pattern in _WEIGHTS.values() for each in folder.glob(pattern)):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                checksum = zlib.crc32(file.read(4096), checksum)
    return checksum


def _is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).is_file() and not _has_weights(folder)


def _merged_folder(adapter: Path, key: str, with_weights: bool) -> Path:
    """Makes an adapter's cache folder, with the base's config and the tokenizer files of both."""
    from huggingface_hub.constants import HF_HOME

    if key != "model.name" or not (weights := sorted(adapter.glob(_ADAPTER_WEIGHTS))):
        problem = "has no adapter_model.safetensors" if key == "model.name" else "is an adapter"
        raise InputError(f"{key}: {adapter} {problem}; name a whole model")
    try:
        base = find_model(adapter_base(adapter), key, with_weights)
    except InputError as error:
        raise InputError(f"{error}; it is the base of the adapter {adapter}") from None
    found = (path for each in (base, adapter) for kind in _METADATA for path in each.glob(kind))
    files = {path.name: path for path in found if not path.name.endswith(".index.json")}
    settings = files.pop(_ADAPTER_CONFIG)
    files["config.json"], digest = base / "config.json", hashlib.sha256(b"%d" % fingerprint(base))
    for path in [*(files[name] for name in sorted(files)), settings, *weights]:
        digest.update(path.read_bytes())
    folder = Path(HF_HOME, "tailrace-merged", digest.hexdigest()[:32])
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ADAPTER_ORIGIN).exists():
        for name, path in files.items():
            shutil.copyfile(path, folder / name)
        for old in folder.parent.iterdir():
            if time.time() - old.stat().st_mtime > MERGED_KEPT_S:
                shutil.rmtree(old, ignore_errors=True)
    # Written by rename, since another command may be reading it.
    (partial := folder / f".{os.getpid()}").write_text(str(adapter))
    partial.replace(folder / ADAPTER_ORIGIN)
    return folder


def _has_metadata(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("tokenizer*"))


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHTS:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return True
        if index.is_file():
            shards = read_json(index, _ShardIndex).weight_map.values()
            return all((folder / shard).is_file() for shard in set(shards))
    return False


def _snapshot(key: str, name: str, patterns: list[str], complete: Callable[[Path], bool]) -> Path:
    # Imported here because it takes half a second, which a local model need not pay.
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and complete(Path(cached).parent):
            return Path(cached).parent
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's client raises whatever its HTTP library does.
        cause = describe(error)[:160]
        raise InputError(
            f"{key}: {name} is not a folder, and the hub did not give it ({cause})"
        ) from None
