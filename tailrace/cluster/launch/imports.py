"""Importing `transformers` once for all the roles of a machine."""

from importlib import import_module
from pathlib import Path
from unittest.mock import patch

_FOR_EVERY_MODEL = ("generation.utils", "modeling_layers")
"""What a model's code imports. Otherwise the planner, each rank and each engine would."""


def import_transformers() -> None:
    """Imports it, and reads the source files of its models once, where it would do so twice.

    The package and its `models` each list what all those files export. They ask one cached
    function, but for two spellings of the same folder.
    """
    import_utils = import_module("transformers.utils.import_utils")
    package = Path(import_module("transformers").__file__ or "").parent
    if scan := getattr(import_utils, name := "create_import_structure_from_path", None):
        listed = scan(package / "models")
        with patch.object(import_utils, name, lambda *_, **__: listed):
            import_module("transformers.models")
    for each in _FOR_EVERY_MODEL:
        import_module(f"transformers.{each}")
