"""The fields of a request to the chat endpoint: each takes effect, is counted or is refused."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from tailrace.core.errors import shorten
from tailrace.core.records import POLICY
from tailrace.rollout.agents.episode import Ask, Message

# The recipe decides on these, since the trainer must know what each token was drawn from.
_SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
)
# These are for a provider's billing, logs and caches, and change no answer.
_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
_ALREADY_SO = {"response_format": {"type": "text"}, "modalities": ["text"]}
_REMEDIES = {
    "response_format": "ask for the format in the prompt",
    "chat_template_kwargs": "set data.chat_template_args",
    "reasoning_effort": "set it in data.chat_template_args",
    "functions": "give them as tools",
}


class ChatRequest(msgspec.Struct):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1)]
    model: str = POLICY
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: str | list[str] | None = None
    n: int | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None

    def ask(self, policy: str) -> Ask:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: the samples of a prompt are episodes of their own")
        limits = [n for n in (self.max_tokens, self.max_completion_tokens) if n is not None]
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        tools = [] if self.tool_choice == "none" else self.tools or []
        messages = list(map(_from_wire, self.messages))
        return Ask(messages, tools, min(limits, default=None), stop, policy)


def overridden(fields: Mapping[str, Any], template_args: Mapping[str, Any]) -> list[str]:
    """The fields on which the recipe decides. Raises ValueError for any other without effect."""
    for name, value in fields.items():
        if name in ChatRequest.__struct_fields__ or name in _SAMPLING | _BOOKKEEPING:
            continue
        keywords = value if name == "chat_template_kwargs" else {name: value}
        is_set = isinstance(keywords, dict) and keywords.items() <= template_args.items()
        is_off = value is None or (not value and name in ("logprobs", "top_logprobs", "functions"))
        if not (is_set or is_off or value == _ALREADY_SO.get(name)):
            remedy = _REMEDIES.get(name, "leave it out")
            raise ValueError(f"the endpoint cannot apply {shorten(name, 60)}; {remedy}")
    is_forced = fields.get("tool_choice") not in (None, "auto", "none")
    given = [name for name in sorted(_SAMPLING) if fields.get(name) is not None]
    return given + ["tool_choice"] * is_forced


def _from_wire(message: Message) -> Message:
    """Chat templates know no developer, and take arguments as a dict."""
    message = message | {"role": "system"} if message.get("role") == "developer" else message
    if message.get("role") == "assistant" and message.get("content") is None:
        message["content"] = message.pop("refusal", None) or ""
    for call in message.get("tool_calls") or ():
        try:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
        except (TypeError, KeyError):
            raise ValueError("a tool call needs a function with name and arguments") from None
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        call["function"] = {"name": name, "arguments": parsed}
    return message
