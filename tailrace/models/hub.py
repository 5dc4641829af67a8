"""Finding a model's folder: as given, in the hub's cache, or by download. Needs no torch."""

import hashlib
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from tailrace.core.errors import InputError, describe
from tailrace.core.recipe.config import ModelConfig
from tailrace.core.rundir import read_json

_METADATA = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_CODE = "*.py"
_COMPANIONS = (
    *("generation_config.json", "tokenizer*", "*vocab*", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "tekken.json", "*.model", "*.tiktoken", "*.spm"),
    *("*processor_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.*"
ADAPTER_ORIGIN = "merged-from"
"""The file, in the folder of a merged model, that holds the path of its LoRA adapter."""
MERGED_KEPT_S = 30 * 86_400


class _ShardIndex(Struct):
    weight_map: dict[str, str]


def find_model(
    model: ModelConfig | str, key: str = "model.name", with_weights: bool = True
) -> Path:
    """The folder with the model's config and tokenizer. No weights are downloaded.

    `with_weights` refuses a folder of the user's that has none. For a LoRA adapter the result is
    a folder in the cache, where `merge_adapter` will put the weights.
    """
    model = ModelConfig(model) if isinstance(model, str) else model
    if not Path(name := model.name).is_absolute():
        folder = _snapshot(key, model, [], _has_metadata)
        if (folder / "config.json").is_file() or not _is_adapter(folder):
            return folder
        name = str(_snapshot(key, model, [_ADAPTER_WEIGHTS], _has_metadata))
    folder = Path(name)
    if _is_adapter(folder):
        return _merged_folder(folder, key, with_weights, model.trust_remote_code)
    if not folder.is_dir():
        raise InputError(f"{key}: {folder} is not a folder")
    if not (folder / "config.json").is_file():
        raise InputError(f"{key}: {folder} has no config.json")
    if with_weights and not _has_weights(folder):
        raise InputError(f"{key}: {folder} has no model.safetensors, or lacks a shard of it")
    return folder


def find_weights(model: ModelConfig | str, key: str = "model.name") -> Path:
    """Like `find_model`, but downloads the weights too. An adapter's folder may be unmerged."""
    model = ModelConfig(model) if isinstance(model, str) else model
    folder = find_model(model, key)
    if (folder / ADAPTER_ORIGIN).exists():
        adapter = Path((folder / ADAPTER_ORIGIN).read_text())
        find_weights(adapter_base(adapter, model.trust_remote_code), key)
        return find_model(model, key)  # Its name depends on the base's weights.
    if Path(model.name).is_absolute():
        return folder
    for name, pattern in _WEIGHTS.items():
        patterns = [pattern, *_shards(folder / f"{name}.index.json")]
        if _has_weights(folder := _snapshot(key, model, patterns, _has_weights)):
            return folder
    raise InputError(f"{key}: {model.name} has no weights that transformers can load")


def weight_files(folder: Path) -> list[Path]:
    """The files from which `transformers` would load the weights."""
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return [folder / name]
        if shards := _shards(folder / f"{name}.index.json"):
            return [folder / each for each in shards]
    return []


def companion_files(folder: Path, with_code: bool) -> list[Path]:
    """The files of a model's tokenizer, templates, processor and generation settings."""
    found = {path for each in _COMPANIONS for path in folder.glob(each) if path.suffix != ".py"}
    return sorted(filter(Path.is_file, {*found, *(folder.glob(_CODE) if with_code else ())}))


def is_unmerged(folder: Path) -> bool:
    return (folder / ADAPTER_ORIGIN).exists() and not _has_weights(folder)


def adapter_base(folder: Path, trust_remote_code: bool = False) -> ModelConfig:
    """The model that an adapter was trained over."""
    settings = read_json(folder / _ADAPTER_CONFIG, dict)
    if not isinstance(name := settings.get("base_model_name_or_path"), str):
        raise InputError(f"{folder / _ADAPTER_CONFIG} names no base_model_name_or_path")
    name = str(Path(name).absolute()) if Path(name).is_dir() else name
    return ModelConfig(name, settings.get("revision"), trust_remote_code=trust_remote_code)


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


def _merged_folder(adapter: Path, key: str, with_weights: bool, trusted: bool) -> Path:
    """Makes an adapter's cache folder, with the base's config and the tokenizer files of both."""
    from huggingface_hub.constants import HF_HOME

    if key != "model.name" or not (weights := sorted(adapter.glob(_ADAPTER_WEIGHTS))):
        problem = "has no adapter_model.safetensors" if key == "model.name" else "is an adapter"
        raise InputError(f"{key}: {adapter} {problem}; name a whole model")
    try:
        base = find_model(adapter_base(adapter, trusted), key, with_weights)
    except InputError as error:
        raise InputError(f"{error}; it is the base of the adapter {adapter}") from None
    kinds = [*_METADATA, _CODE] if trusted else _METADATA
    found = (path for each in (base, adapter) for kind in kinds for path in each.glob(kind))
    files = {path.name: path for path in found if not path.name.endswith(".index.json")}
    if (adapter / "chat_template.jinja").exists() and not (adapter / "chat_template.json").exists():
        files.pop("chat_template.json", None)  # The base's would hide the adapter's.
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
    return bool(files := weight_files(folder)) and all(map(Path.is_file, files))


def _shards(index: Path) -> list[str]:
    return sorted({*read_json(index, _ShardIndex).weight_map.values()}) if index.is_file() else []


def _lacks_parts(folder: Path, with_code: bool) -> bool:
    """Whether a config calls for files that another program, which filled the cache, left out."""
    configs = "".join(path.read_text(errors="replace") for path in folder.glob("*config.json"))
    if '"vision_config"' in configs and not any(folder.glob("*processor_config.json")):
        return True
    maps = "".join(re.findall(r'"auto_map":\s*{.*?}', configs, re.DOTALL)) if with_code else ""
    return not all((folder / f"{each}.py").is_file() for each in re.findall(r'"(\w+)\.\w+"', maps))


def _snapshot(
    key: str, model: ModelConfig, weights: list[str], complete: Callable[[Path], bool]
) -> Path:
    """The model's folder in the hub's cache, with its small files and these `weights`."""
    # Imported here because it takes half a second, which a local model need not pay.
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    name, revision, trusted = model.name, model.revision, model.trust_remote_code
    patterns = [*_METADATA, *weights, *([_CODE] if trusted else [])]

    def download() -> Path:
        options: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(name, revision=revision, **options))

    try:
        cached = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(cached, str) or not complete(folder := Path(cached).parent):
            return download()
        if _lacks_parts(folder, trusted):
            revision = folder.name  # The commit, since the branch may have moved on.
            with suppress(Exception):  # Without the hub, the run may yet do without them.
                download()
        return folder
    except Exception as error:  # The hub's client raises whatever its HTTP library does.
        which = f" at model.revision {model.revision}" if model.revision else ""
        raise InputError(
            f"{key}: {name} is not a folder, and the hub did not give it{which} "
            f"({describe(error)[:160]})"
        ) from None
