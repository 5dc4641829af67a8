"""An update of an engine's weights: their layout, where to fetch them, and how to verify them."""

from typing import Any, Literal

from msgspec import Struct

from tailrace.core.records import ImageRef


class TensorInfo(Struct, frozen=True, array_like=True):
    name: str
    shape: tuple[int, ...]


class Origin(Struct, frozen=True):
    """The folder that a model was loaded from, and the recipe's settings for loading it."""

    folder: str
    overrides: dict[str, Any] = {}
    trust_remote_code: bool = False


class WeightLayout(Struct, frozen=True):
    """The order of a model's tensors in one flat buffer. Tied tensors appear once."""

    dtype: str
    tensors: tuple[TensorInfo, ...]
    origin: Origin | None = None
    """If given, files and servers get the tensors under the names that they have there."""


class FileSource(Struct, frozen=True, tag="file"):
    """A folder that `transformers` loads, or peft if only an adapter is sent."""

    path: str


class BroadcastSource(Struct, frozen=True, tag="collective"):
    """Where to meet the sender, which is rank 0. The engine's workers start at `rank`."""

    host: str
    port: int
    world_size: int
    rank: int
    backend: Literal["gloo", "nccl"]
    nccl_id: bytes | None = None
    """For vLLM, whose NCCL group meets without a store."""
    lent: dict[str, int] = {}
    """The shared memory that holds the pieces, as sizes by path, if the engine is to copy them."""


class SharedSource(Struct, frozen=True, tag="shared"):
    """The trainer's staging buffer itself, and a socket to call once it has been copied."""

    path: str
    done: str


Source = FileSource | BroadcastSource | SharedSource


class Probe(Struct, frozen=True):
    """Prompts with the likeliest next tokens and their log-probabilities, to verify a version."""

    prompts: list[list[int]]
    expected: list[dict[int, float]]
    images: tuple[ImageRef, ...] = ()
    """Those in each of the prompts."""
    with_image: "Probe | None" = None
    """In a run with images: further prompts, which also test the vision tower."""


class WeightUpdate(Struct, frozen=True):
    """All that an engine needs to fetch and verify one version."""

    version: int
    layout: WeightLayout
    checksum: int | None
    """None if it is not known yet, and follows the weights in their broadcast."""
    source: Source
    probe: Probe | None = None
    """For an engine that cannot compare the checksum."""
