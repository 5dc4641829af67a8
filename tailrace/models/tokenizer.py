"""Formatting and tokenizing prompts, and decoding ids to text for rewards and people."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from tailrace.core.errors import InputError
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import IMAGE_MARK, ImageRef, Prompt, as_parts, image_mark, image_size
from tailrace.core.rundir import read_json
from tailrace.models.chat_template import ChatTemplate, Message, TurnMarks
from tailrace.models.config import load_error
from tailrace.models.processor import Processor, has_processor


class Formatted(NamedTuple):
    """A prompt as the model reads it."""

    text: str
    add_start: bool = False


class Tokenizer:
    """A model's tokenizer and chat template, which refuses prompts that they would garble."""

    def __init__(
        self,
        folder: str,
        chat: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        *,
        template: str | None = None,
        trust_remote_code: bool = False,
        processor: Mapping[str, Any] | None = None,
    ) -> None:
        """With `chat`, a text prompt is a user's message, if the model has a chat template."""
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # Each tokenizer backend raises errors of its own.
            raise load_error("model.name", f"load the tokenizer of {folder}", error) from None
        if template := template or _processor_template(folder):
            self.inner.chat_template = template
        self.end_id: int | None = self.inner.eos_token_id
        self.has_vision = has_processor(folder)
        self._load_processor = partial(Processor, folder, processor or {}, trust_remote_code)
        renderer = _PartsRenderer(self) if self.has_vision else self.inner
        self.chat_template = ChatTemplate(renderer, template_args or {})
        self.template, self._chat = self.chat_template.source, chat is not False
        self.render = self.chat_template.render
        """Applies the template, without checking whether it leaves anything out."""
        self.special_tokens = tuple(
            token.content for token in self.inner.added_tokens_decoder.values() if token.special
        )
        self._marker = re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")
        self._known: set[int] = set()
        """The ids that `decode` has found in the vocabulary."""

    @classmethod
    def of(cls, recipe: Recipe, folder: str) -> "Tokenizer":
        """The tokenizer in `folder`, with all that a policy's recipe says about it."""
        model, data = recipe.model, recipe.data
        return cls(
            folder,
            data.chat,
            data.chat_template_args,
            template=model.chat_template,
            trust_remote_code=model.trust_remote_code,
            processor=model.processor,
        )

    @cached_property
    def processor(self) -> Processor:
        """Loaded only if there are images. Raises ValueError if the model takes none."""
        if not self.has_vision:
            raise ValueError("the model reads only text: it has no image processor")
        return self._load_processor()

    @cached_property
    def can_process_images(self) -> bool:
        with suppress(ValueError, InputError):
            return bool(self.processor)
        return False

    @cached_property
    def image_frame(self) -> tuple[str, str]:
        """The special tokens that the chat template writes before and after an image's mark."""
        with suppress(ValueError):
            text = self.render([{"role": "user", "content": f"0{image_mark('0')}0"}])
            specials = f"((?:{self._marker.pattern})*)"
            if found := re.search(f"0{specials}{IMAGE_MARK.pattern}{specials}", text):
                return found[1], found[3]
        return "", ""

    @cached_property
    def _turn_marks(self) -> TurnMarks:
        return TurnMarks(self.render, self.inner.get_added_vocab())

    @cached_property
    def _starts(self) -> tuple[str, ...]:
        """The start token, and the first that the tokenizer puts before a text."""
        first = self.ids("a", add_start=True)[:1]
        added = self.decode(first, special=True) if first != self.ids("a")[:1] else None
        return tuple(filter(None, [self.inner.bos_token, added]))

    def has_special(self, text: str) -> bool:
        return bool(self._marker.search(text))

    def is_formatted(self, text: str) -> bool:
        """Whether the text is a whole prompt in the chat template's format."""
        return bool(self.template) and self._turn_marks.is_whole(text)

    def wraps(self, prompt: Prompt) -> bool:
        """Whether a prompt goes through the chat template. One that is formatted does not."""
        if not isinstance(prompt, str):
            is_lone = len(prompt) == 1 and prompt[0]["role"] == "user"
            return not (is_lone and self._turn_marks.is_whole(prompt[0]["content"]))
        if not (self._chat and self.template) or prompt.lstrip().startswith(self.special_tokens):
            return False
        return not self._turn_marks.is_whole(prompt)

    def format(
        self, prompt: Prompt, tools: Sequence[Any] = (), args: Mapping[str, Any] | None = None
    ) -> Formatted:
        """Formats a prompt. Raises ValueError if the model cannot take all of it.

        A final assistant message is left open, for the model to continue. `args` are a row's
        keywords for the template, which override the recipe's.
        """
        if not self.wraps(prompt):
            text = prompt if isinstance(prompt, str) else prompt[0]["content"]
            if args or not all(each.get("function", each)["name"] in text for each in tools):
                raise ValueError(
                    "the prompt does not go through the chat template, which alone could apply its "
                    f"{'chat_template_kwargs' if args else 'tools'}; give it as plain messages"
                )
            return self.raw(text)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        # Later messages of an agent's history are its observations, which may quote anything.
        self._check_unformatted(messages[: 1 + (messages[0]["role"] != "user")])
        # The template is the whole format, start token included.
        text = self.render(messages, tools, args)
        self.chat_template.check_complete(messages, tools, args or {})
        self.chat_template.check_uncut(text, messages, tools, args or {})
        # A processor, though, adds the start token if the template has left it out.
        return self.raw(text) if self.has_vision else Formatted(text)

    def check_row(self, prompt: Prompt) -> None:
        """Applies the stricter checks that hold for a row's messages but not for an agent's."""
        if not isinstance(prompt, str) and self.template and self.wraps(prompt):
            self._check_unformatted(prompt)
            self.chat_template.check_keys(prompt)

    def _check_unformatted(self, messages: Sequence[Message]) -> None:
        for number, message in enumerate(messages):
            is_written = message["role"] in ("system", "user")
            if is_written and self.template and self._turn_marks.are_in(message["content"]):
                raise ValueError(
                    f"message {number} has the marks of a chat template, and would be formatted "
                    "twice; remove them, or give the whole prompt as text with data.chat=false"
                )

    def raw(self, text: str) -> Formatted:
        """Takes text without the template. It gets a start token unless it has one."""
        return Formatted(text, add_start=not text.lstrip().startswith(self._starts))

    def encode(self, prompt: Prompt | Formatted) -> list[int]:
        formatted = prompt if isinstance(prompt, Formatted) else self.format(prompt)
        if not (ids := self.ids(*formatted)):
            raise ValueError("the prompt has no tokens")
        return ids

    def ids(self, text: str, add_start: bool = False) -> list[int]:
        """The ids of a text, in which the marks of images are expanded."""
        text = IMAGE_MARK.sub(lambda found: self.processor.expansion(image_size(found[1])), text)
        text.encode()  # Half a surrogate pair gives a clear error here, and an obscure one below.
        ids: list[int] = self.inner.encode(text, add_special_tokens=add_start, verbose=False)
        return ids

    def images_in(self, text: str, ids: Sequence[int]) -> tuple[ImageRef, ...]:
        """Where the images of `text` lie in its `ids`. A placeholder written out is not one."""
        if len(pieces := IMAGE_MARK.split(text)) == 1:
            return ()
        processor, images, passed = self.processor, [], 0
        places = [at for at, id in enumerate(ids) if id == processor.placeholder_id]
        pieces[1::2] = (processor.expansion(image_size(name)) for name in IMAGE_MARK.findall(text))
        counts = [each.count(processor.placeholder) for each in pieces]
        if sum(counts) != len(places) or not all(counts[1::2]):
            raise ValueError(f"the prompt's {processor.placeholder} tokens do not match its images")
        for name, before, count in zip(
            IMAGE_MARK.findall(text), counts[::2], counts[1::2], strict=False
        ):
            first, passed = passed + before, passed + before + count
            images.append(ImageRef(name, places[first], places[passed - 1] + 1))
        return tuple(images)

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Decodes ids, leaving out those that the model has but the tokenizer lacks."""
        if fresh := set(ids).difference(self._known):
            self._known.update(e for e in fresh if self.inner.convert_ids_to_tokens(e) is not None)
            ids = [id for id in ids if id in self._known]
        text: str = self.inner.decode(list(ids), skip_special_tokens=not special)
        return text

    def defang(self, text: str) -> str:
        """Breaks up any special token in the text, so that it cannot end or begin a turn."""
        return self._marker.sub(lambda found: f"{found[0][0]} {found[0][1:]}", text)


class _PartsRenderer:
    """Stands in for a vision model's tokenizer where its chat template is applied.

    It takes messages whose content is text with the marks of images, gives the template the parts
    that it needs, and returns text that has those marks where the template put the images.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._apply = tokenizer, tokenizer.inner.apply_chat_template
        self._needs_parts: dict[str, bool] = {}
        question = self._probe([], "user")
        answer = self._probe([question], "assistant")
        self._probe([], "system", question)
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
        self._probe([question, answer | {"tool_calls": [call]}], "tool")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer.inner, name)

    def _probe(self, before: list[Message], role: str, *after: Message) -> Message:
        """Notes whether the template shows this role's text only as a part. Returns a message."""
        for content in ("standin", [{"type": "text", "text": "standin"}]):
            with suppress(Exception):  # A template is a program, and may raise anything.
                text = self._apply(
                    [*before, {"role": role, "content": content}, *after], tokenize=False
                )
                if "standin" in text and "'standin'" not in text:
                    self._needs_parts[role] = not isinstance(content, str)
                    break
        return self._with_parts({"role": role, "content": "other"})

    def _with_parts(self, message: Message) -> Message:
        if not isinstance(text := message.get("content"), str):
            return message
        content = as_parts(text, lambda _: {"type": "image"})
        needs_parts = self._needs_parts.get(message["role"], self._needs_parts.get("user"))
        if needs_parts and isinstance(content, str):
            content = [{"type": "text", "text": text}]
        return message | {"content": content}

    def apply_chat_template(self, messages: list[Message], **options: Any) -> Any:
        if any(each["role"] == "tool" and _marks_in([each]) for each in messages):
            with suppress(Exception):
                return self._render(messages, options)
            messages = _with_images_after_results(messages)
        return self._render(messages, options)

    def _render(self, messages: list[Message], options: dict[str, Any]) -> Any:
        with_parts = list(map(self._with_parts, messages))
        if not (marks := _marks_in(messages)):
            return self._apply(with_parts, **options)
        # Text may hold the model's own mark, which must not be taken for an image's place.
        own, hidden = self._tokenizer.processor.mark, image_mark("none")
        with_parts, options = _in_texts([with_parts, options], lambda e: e.replace(own, hidden))
        pieces = self._apply(with_parts, **options).split(own)
        if len(pieces) != len(marks) + 1:
            raise ValueError(f"it shows {len(pieces) - 1} of the messages' {len(marks)} images")
        return "".join(map(str.__add__, pieces, [*marks, ""])).replace(hidden, own)


def _marks_in(messages: list[Message]) -> list[str]:
    return [e[0] for each in messages for e in IMAGE_MARK.finditer(str(each.get("content")))]


def _in_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_texts(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_in_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def _with_images_after_results(messages: list[Message]) -> list[Message]:
    """Moves the images of tools' results into a user's message that follows those results."""
    moved: list[Message] = []
    for is_result, run in groupby(messages, lambda each: each["role"] == "tool"):
        if (marks := _marks_in(some := list(run))) and is_result:
            some = [each | {"content": IMAGE_MARK.sub("[image]", each["content"])} for each in some]
            some.append({"role": "user", "content": "".join(marks)})
        moved += some
    return moved


def _processor_template(folder: str) -> str | None:
    """A vision model's template, from the files that only its processor would read."""
    paths = (Path(folder, name) for name in ("processor_config.json", "chat_template.json"))
    found = (read_json(path, dict).get("chat_template") for path in paths if path.is_file())
    return next(filter(None, found), None)


class TextStream:
    """Decodes a growing list of ids piece by piece, at a constant cost per piece."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode = tokenizer.decode
        self._seen = self._read = 0
        self._before: Sequence[int] = []
        """The last piece's ids. They decide whether the next piece starts with a space."""

    def more(self, ids: Sequence[int]) -> str:
        """Returns the new text in `ids`, or nothing while a character lacks some bytes."""
        if len(ids) == self._seen:
            return ""
        self._seen, fresh = len(ids), ids[self._read :]
        text = self._decode([*self._before, *fresh])
        # A character has four bytes at most, so a long run of broken ones stays broken.
        if text.endswith("\ufffd") and not text.endswith("\ufffd" * 8):
            return ""
        self._read = len(ids)
        if new := text[len(self._decode(self._before)) :]:
            self._before = fresh
        return new
