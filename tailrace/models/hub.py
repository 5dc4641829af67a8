"""Finding a model's folder: as given, in the hub's cache, or by download. Needs no torch."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path

from tailrace.core.errors import InputError, describe

_METADATA = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}


def find_model(name: str, key: str = "model.name", with_weights: bool = True) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded.

    `with_weights` refuses a folder of the user's that has none.
    """
    if not Path(name).is_absolute():
        return _snapshot(key, name, _METADATA, _has_metadata)
    folder = Path(name)
    if not folder.is_dir():
        raise InputError(f"{key}: {folder} is not a folder")
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {folder} has no config.json")
    if with_weights and not _has_weights(folder):
        raise InputError(f"{key}: {folder} has no model.safetensors, or lacks a shard of it")
    return folder


def find_weights(name: str, key: str = "model.name") -> Path:
    """The same folder, with the weights in it."""
    if Path(name).is_absolute():
        return Path(name)
    for pattern in _WEIGHTS.values():
        if _has_weights(folder := _snapshot(key, name, [*_METADATA, pattern], _has_weights)):
            return folder
    raise InputError(f"{key}: {name} has no weights that transformers can load")


def fingerprint(folder: Path) -> int:
    """Tells models apart by samples of their weight files, without reading those whole."""
    checksum = 0
    for path in sorted(each for pattern in _WEIGHTS.values() for each in folder.glob(pattern)):
        with path.open("rb") as file:
            for part in range(16):
                file.seek(path.stat().st_size * part // 16)
                checksum = zlib.crc32(file.read(4096), checksum)
    return checksum


def _has_metadata(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("tokenizer*"))


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHTS:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return True
        if index.is_file():
            try:
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
            except (ValueError, KeyError) as error:
                raise InputError(f"{index} is damaged: {describe(error)}") from None
            return all((folder / shard).is_file() for shard in shards)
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
