"""Which device each role gets, and how weights travel between them."""

from tailrace.core.config import Recipe, Transport
from tailrace.core.errors import InputError
from tailrace.core.plan import Placement


def place(recipe: Recipe, gpus: int, cores: int) -> Placement:
    trainer, engines, transport = _devices(recipe, gpus)
    # Twice a fair share: trainer and engines often wait for each other, and their threads sleep.
    threads = min(cores, max(1, 2 * cores // (1 + len(engines))))
    return Placement(trainer, engines, transport, recipe.cluster.threads or threads)


def _devices(recipe: Recipe, gpus: int) -> tuple[str, tuple[str, ...], Transport]:
    """The trainer takes the first GPU and each engine another; a single GPU is shared."""
    count, transport = recipe.engine.count, recipe.weights.transport
    if recipe.model.device == "cuda" and gpus == 0:
        raise InputError('model.device is "cuda", but torch sees no GPU; set it to "cpu"')
    if recipe.model.device == "cpu" or gpus == 0:
        return "cpu", ("cpu",) * count, transport or "collective"
    if gpus == 1 and count == 1:
        if transport == "collective":
            raise InputError(
                'weights.transport="collective" needs two GPUs, since NCCL refuses two ranks on '
                'one; set it to "file"'
            )
        return "cuda:0", ("cuda:0",), "file"
    if count + 1 > gpus:
        raise InputError(
            f"engine.count={count} needs {count + 1} GPUs with the trainer's, and there are "
            f"{gpus}; set it to {max(1, gpus - 1)}"
        )
    engines = tuple(f"cuda:{index + 1}" for index in range(count))
    return "cuda:0", engines, transport or "collective"
