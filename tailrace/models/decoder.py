"""A loaded model, run on the fast path or the general one, and compared with `transformers`.

On the fast path, `hidden` takes many sequences in one row, and the caller supplies the layers that
mix tokens: the engine's use its cache, and the trainer's a tree of packed tokens. On the general
path, `call` runs the whole model as `transformers` does.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import logging

from tailrace.core.errors import InputError, describe, shorten
from tailrace.core.plan import LoraPlan, ModelPlan
from tailrace.core.records import ImageRef
from tailrace.models.adapter import ModelAdapter, PackedInputs, adapter_for
from tailrace.models.config import load_config, load_error
from tailrace.models.devices import to_device
from tailrace.models.lora import add_lora_on_host, published_name
from tailrace.models.packed.attention import ATTENTION_NAME
from tailrace.models.vision import Stretch, Vision

_UNLIKELY = 10.0
"""How far below a model's lowest logit are those of the ids that it lacks, or must not choose."""


class Trial(NamedTuple):
    """A short sequence on which two ways to run a model are compared."""

    ids: list[int]
    images: tuple[ImageRef, ...] = ()


LastLogits = Callable[[Sequence[Trial]], Tensor]
"""One way to run a model. It gives `[sequences, vocabulary]`: the logits after each sequence."""


class Decoder:
    """A policy's model with its weights, as the trainer and the built-in engine both run it."""

    def __init__(
        self,
        plan: ModelPlan,
        device: torch.device,
        dtype: str | None,
        lora: LoraPlan | None = None,
        images: str = "",
        model: Any = None,
        load: Callable[[ModelAdapter, ModelPlan, str | None], Any] | None = None,
    ) -> None:
        """Loads the model on the host, for the caller to move to `device`.

        Without a `dtype`, the weights keep the files' precision and share the files' memory.
        `images` is the folder of the run's images. A given `model` is used instead of the files,
        and a given `load` instead of `load_model`.
        """
        self.plan, self.device, self.is_packed = plan, device, plan.path == "fast"
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # cuDNN plans again for every new shape, and no two passes here have the same shape.
            torch.backends.cuda.enable_cudnn_sdp(False)
        trust = plan.trust_remote_code
        read = partial(load_config, plan.folder, plan.overrides, trust_remote_code=trust)
        self.adapter = adapter_for(model.config if model else read(), trust)
        with torch.random.fork_rng(devices=[]):  # An adapter starts the same after any `load`.
            self.model: Any = model or (load or load_model)(self.adapter, plan, dtype)
        self._text_model = self.adapter.text_model(self.model)
        towers = () if plan.trains_vision else self.adapter.towers(self.model).values()
        for tower in towers:
            tower.requires_grad_(False)
        self.changing = {name for name, each in self.model.named_parameters() if each.requires_grad}
        """The plain model's parameters that training can change: all but a frozen tower's."""
        if lora:
            add_lora_on_host(self.model, lora)
        sees = plan.processor is not None and images
        self.vision = Vision(self.adapter, self.model, plan, images) if sees else None
        self.hidden = partial(self.adapter.hidden, self.model)
        self.keywords = inspect.signature(self.model.forward).parameters.keys()
        """Those that the whole model's forward pass names."""
        if self.is_packed:
            self.adapter.make_packed(self.model)
        elif self.adapter.setting("attn_logit_softcapping"):
            self.adapter.use_attention(self._text_model, "eager")  # The default ignores the cap.

    def parameters(self) -> dict[str, nn.Parameter]:
        """The trainable parameters, under the names by which they are sent to engines."""
        named = self.model.named_parameters()
        return {published_name(name): each for name, each in named if each.requires_grad}

    def logits(self, hidden: Tensor) -> Tensor:
        """Turns what `hidden` gives into logits, `[tokens, vocabulary]` in fp32."""
        return self._for_policy(self.adapter.head(self.model, hidden))

    def _for_policy(self, logits: Tensor) -> Tensor:
        """A second model's logits, for just the ids that the policy can sample."""
        size, ends = self.plan.policy_vocabulary or logits.shape[-1], list(self.plan.joined_ends)
        logits = logits[..., :size] if size < logits.shape[-1] else logits
        if not (lacking := size - logits.shape[-1]) and not ends:
            return logits
        unlikely = logits.amin(-1, keepdim=True) - _UNLIKELY
        logits = torch.cat([logits, unlikely.expand(*logits.shape[:-1], lacking)], -1)
        if ends:
            logits[..., ends[0]] = logits[..., ends].logsumexp(-1)
            logits[..., ends[1:]] = unlikely
        return logits

    def _known(self, ids: Tensor) -> Tensor:
        """The policy may sample an id of its padding, for which a second model has no embedding."""
        size = self.adapter.vocabulary
        return ids.masked_fill(ids >= size, 0) if self.plan.policy_vocabulary > size else ids

    def inputs(self, ids: Any, positions: Any, stretches: Sequence[Stretch]) -> PackedInputs:
        """What `hidden` takes for packed tokens, of which the `stretches` belong to images."""
        tokens = self._known(to_device(ids, self.device))
        if not stretches:
            return PackedInputs(tokens, to_device(positions, self.device))
        assert self.vision
        return self.vision.pack(tokens, positions, stretches)

    def call(self, ids: Tensor, images: Sequence[ImageRef], last: int, **options: Any) -> Any:
        """Runs the whole model on `[sequences, tokens]`. It may keep only the `last` logits."""
        options |= {"logits_to_keep": last} if "logits_to_keep" in self.keywords else {}
        ids = self._known(ids)
        with ExitStack() as stack:
            if self.vision:
                keywords, shown = self.vision.keywords(ids, images)
                options |= keywords
                # A sampled placeholder is text. The model would count it as an image's, so only
                # the embedding layer gets to see it.
                if (stray := (ids == self.vision.placeholder) & ~shown).any():
                    restore = partial(_restore, stray, self.vision.placeholder)
                    embeddings, ids = self.model.get_input_embeddings(), ids.masked_fill(stray, 0)
                    stack.enter_context(embeddings.register_forward_pre_hook(restore))
            output = self.model(input_ids=ids, return_dict=True, **{"use_cache": False} | options)
        output.logits = self._for_policy(output.logits)
        return output

    def trials(self) -> list[Trial]:
        """Sequences that differ in length, share their starts, and have no special tokens."""
        configs = vars(self.adapter.config) | vars(self.adapter.text)
        special = [value for name, value in configs.items() if "token_i" in name]
        ids = [(3 + 37 * index) % self.adapter.vocabulary for index in range(64)]
        ids = [each for each in ids if each not in special]
        sequences = ids[:10], ids[:8] + ids[10:12], ids[:2] + ids[12:15], ids[15:25]
        return [Trial(each[-self.plan.context :]) for each in sequences]

    @torch.no_grad()
    def expected(self, trials: Sequence[Trial], together: bool = False) -> Tensor:
        """The logits after each sequence, from the model's own code.

        With `together`, sequences of one length share a call. They must have no images.
        """
        calls: dict[int, list[int]] = {}
        for number, trial in enumerate(trials):
            calls.setdefault(len(trial.ids) if together else number, []).append(number)
        rows: dict[int, Tensor] = {}
        with ExitStack() as stack:
            if self.is_packed:
                # Only eager attention is sure to apply caps and sinks.
                self.adapter.use_attention(self._text_model, "eager")
                stack.enter_context(quietly())
                stack.callback(self.adapter.use_attention, self._text_model, ATTENTION_NAME)
            for numbers in calls.values():
                ids = to_device([trials[each].ids for each in numbers], self.device)
                output = self.call(ids, trials[numbers[0]].images, 1)
                rows.update(zip(numbers, output.logits[:, -1], strict=True))
        logits = torch.stack([rows[each] for each in range(len(trials))])
        if not logits.isfinite().all():
            raise InputError("model.name: the model's own output is not finite")
        return logits

    @torch.no_grad()
    def difference(self, run: LastLogits, trials: Sequence[Trial], expected: Tensor) -> str | None:
        """Says how the caller's way to run the model differs from the `expected`, if it does."""
        try:
            got = run(trials).float().log_softmax(-1).view(expected.shape)
        except NotImplementedError as error:
            return str(error)
        except (InputError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A model's code may raise anything at inputs that surprise it.
            return shorten(describe(error), 160)
        wanted = expected.float().log_softmax(-1)
        gaps = (got - wanted).square().mean(-1).sqrt().sort(descending=True).values
        # In bfloat16, rounding may send one sequence's token to another expert.
        tolerance, excused = (3e-4, 0) if self.plan.dtype == "float32" else (0.2, 1)
        gap = gaps[excused] if got.isfinite().all() else torch.inf
        if gap <= tolerance * wanted.std() + 1e-6:
            return None
        return f"its log-probabilities differ from those of transformers by {gap:.2g}"

    def verify(self, run: LastLogits, expected: Tensor | None = None) -> None:
        """Refuses the model unless the caller's way to run it agrees with plain `transformers`."""
        # Each call reads all the weights. That the fast path keeps sequences apart, the planner
        # has shown on a stand-in, with a call for each.
        trials = self.trials()
        expected = self.expected(trials, together=self.is_packed) if expected is None else expected
        if reason := self.difference(run, trials, expected):
            remedy = ' on the fast path; set model.path="general"' * self.is_packed
            raise self.adapter.refusal(reason + remedy)


@contextmanager
def quietly() -> Iterator[None]:
    """Silences the advice of `transformers`, which in a comparison is not about the run."""
    level = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _restore(stray: Tensor, id: int, _: nn.Module, arguments: Any) -> Any:
    return arguments[0].masked_fill(stray, id) if arguments[0].shape == stray.shape else None


def load_model(adapter: ModelAdapter, plan: ModelPlan, dtype: str | None, **options: Any) -> Any:
    """The model from its files, which must fit it. The `options` are for `from_pretrained`."""
    adapter.config.dtype = None  # "auto" then asks the files, which a config may misdescribe.
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        model, report = adapter.load(plan.folder, dtype=dtype or "auto", **options)
    except Exception as error:  # Each weight format raises errors of its own.
        raise load_error("model.name", f"load {plan.folder}", error) from error
    # transformers would fill these at random, differently in the trainer and in each engine.
    unloaded = sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])])
    if unloaded:
        cause = "model.overrides" if plan.overrides else "model.name"
        raise InputError(
            f"{cause}: the weights in {plan.folder} do not fit the config: "
            f"{unloaded[0]} is missing or of another shape ({len(unloaded)} tensors in all)"
        )
    # With dropout, the trainer's policy would differ from the one that sampled.
    return model.eval()
