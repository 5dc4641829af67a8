"""An MCP server for the tests: `mcp_server.py FOLDER [PORT]`. It lists two tools on a page."""

import io
import json
import os
import signal
import sys
from pathlib import Path

import anyio
import mcp_types as types
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server

FOLDER = Path(sys.argv[1])
NAMES = ["add", "structured", "picture", "fails", "hangs", "variables", "faulty"]
NUMBERS = {"a": {"type": "integer", "title": "A"}, "b": {"type": "integer", "title": "B"}}


async def list_tools(context, params):
    start = int(params.cursor) if params and params.cursor else 0
    sums = {"properties": NUMBERS, "required": ["a", "b"]}
    tools = [
        types.Tool(name=each, input_schema={"type": "object"} | (sums if each == "add" else {}))
        for each in NAMES[start : start + 2]
    ]
    cursor = str(start + 2) if start + 2 < len(NAMES) else None
    return types.ListToolsResult(tools=tools, next_cursor=cursor)


def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(type="text", text=str(value))], **more)


def picture():
    import base64

    from PIL import Image

    Image.new("RGB", (48, 32), "red").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return types.ImageContent(type="image", data=data, mime_type="image/png")


async def call_tool(context, params):
    arguments = params.arguments or {}
    match params.name:
        case "add":
            return text(arguments["a"] + arguments["b"])
        case "structured":
            return types.CallToolResult(content=[], structured_content={"celsius": 21})
        case "picture":
            return types.CallToolResult(content=[*text("A flag:").content, picture()])
        case "fails":
            return text("no such city", is_error=True)
        case "hangs":
            await anyio.sleep_forever()
        case "variables":
            return text(json.dumps({k: v for k, v in os.environ.items() if "TEST_" in k}))
        case "faulty":
            if not (FOLDER / "struck").exists():
                (FOLDER / "struck").touch()
                os.kill(os.getpid(), getattr(signal, arguments["signal"]))
            return text("sound")


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def with_token(app):
    async def guarded(scope, receive, send):
        wanted = os.environ.get("TOKEN")
        given = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        if scope["type"] != "http" or not wanted or given == f"Bearer {wanted}":
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})

    return guarded


server = Server("tests", on_list_tools=list_tools, on_call_tool=call_tool)
with (FOLDER / "pids").open("a") as pids:
    print(os.getpid(), file=pids)
if sys.argv[2:3] and sys.argv[2].isdigit():
    uvicorn.run(with_token(server.streamable_http_app()), port=int(sys.argv[2]), log_level="error")
else:
    anyio.run(serve_stdio)
