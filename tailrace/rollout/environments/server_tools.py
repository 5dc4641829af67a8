"""Tools that a server runs, and their results in the form of the Model Context Protocol (MCP)."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any


class ToolError(Exception):
    """A server's report that a call has failed. The model is given its text."""


@dataclass(slots=True)
class ServerTool:
    """A tool whose arguments the server checks."""

    schema: dict[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[Any]]
    after_timeout: Callable[[], Awaitable[None]]
    """Raises ServerLostError if it is the whole server that hangs, and not only this call."""

    def bind(self, arguments: Any) -> dict[str, Any]:
        if not isinstance(arguments, dict):
            raise TypeError("its arguments must be a JSON object")
        for name in self.schema["function"]["parameters"].get("required", ()):
            if name not in arguments:
                raise TypeError(f"missing a required argument: {name!r}")
        return arguments

    async def run(self, arguments: dict[str, Any]) -> Any:
        return await self.call(arguments)


def tool_schema(
    name: str, description: str | None, parameters: Mapping[str, Any]
) -> dict[str, Any]:
    """A tool's schema in OpenAI's form, without the titles that pydantic makes of names."""
    properties = {
        name: _untitled(each) if isinstance(each, dict) else {}
        for name, each in parameters.get("properties", {}).items()
    }
    arguments = {"type": "object"} | _untitled(parameters) | {"properties": properties}
    described = {"name": name, "description": description or "", "parameters": arguments}
    return {"type": "function", "function": described}


def _untitled(schema: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != "title"}


def read_result(result: Mapping[str, Any]) -> str | list[Any]:
    """The text, or texts and images, of an MCP result. Raises ToolError if it reports a failure.

    A server usually repeats its structured result as text, so that is read only if there is none.
    """
    parts = [_read_block(each) for each in result.get("content") or ()]
    structured = result.get("structured_content")
    if structured is not None and not any(isinstance(each, str) for each in parts):
        parts.append(json.dumps(structured, ensure_ascii=False))
    texts = [each for each in parts if isinstance(each, str)]
    if result.get("is_error"):
        raise ToolError("\n".join(texts) or "the call failed")
    return "\n".join(texts) if texts == parts else parts


def _read_block(block: Mapping[str, Any]) -> Any:
    block = block.get("resource") or block
    kind = block.get("mime_type") or block.get("mimeType") or "data"
    if isinstance(text := block.get("text"), str):
        return text
    if not (data := block.get("data") or block.get("blob")):
        return str(block.get("uri", ""))
    if not kind.startswith("image/"):
        return f"[{kind}, which cannot be shown]"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
