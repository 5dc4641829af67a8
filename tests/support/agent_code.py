"""A user's file of tools, agents and environments."""

SOURCE = '''
import asyncio, contextlib, functools, io, json, os, re, threading, time
from typing import Literal
import aiohttp, numpy, openai

HERE = os.path.dirname(__file__)

def note(text):
    with open(f"{HERE}/notes", "a") as file:
        print(text, file=file)

def add(a: int, b: int = 0, base: Literal["ten", "two"] = "ten") -> int:
    """Adds two numbers.

    Args:
        a: The first,
            which is needed.
    """
    note("add")
    return a + b

def echo(text: str, times: int) -> str:
    return text * times

def broken() -> str:
    raise KeyError("boom")

async def hangs() -> str:
    await asyncio.sleep(600)

def stuck_once() -> str:
    first = not os.path.exists(f"{HERE}/stuck")
    open(f"{HERE}/stuck", "w").close()
    time.sleep(600 * first)
    return "free"

meeting = threading.Barrier(2)

def meet() -> str:
    meeting.wait(3)
    return "met"

def untyped(a): ...

def length(sample):
    return {"reward": len(sample.messages), "seen": json.dumps([sample.info, sample.stop_reason])}

async def asks_again(episode):
    first = await episode.generate()
    more = [first.message, {"role": "user", "content": "Sure?"}]
    second = await episode.generate(episode.messages + more)
    episode.info["texts"] = {first.text}, second.text
    return {"reward": 0.5, "why": "because"}

async def forgets(episode):
    await episode.generate()
    await episode.generate([{"role": "user", "content": "In short?"}])

async def drifts(episode):
    first = await episode.generate()
    note("x")
    more = {"role": "user", "content": open(f"{HERE}/notes").read()}
    await episode.generate([*episode.messages, first.message, more])

async def in_ids(episode):
    first = await episode.generate([1, *episode.row["ids"]], max_new_tokens=2)
    await episode.generate([1, *episode.row["ids"], *first.tokens, 50], max_new_tokens=1)

async def raises(episode):
    await episode.generate()
    raise SystemExit("gone")

async def silent(episode):
    return 1

async def dawdles(episode):
    await episode.generate()
    episode.reward = 0.25
    await asyncio.sleep(600)

class Counting:
    def __init__(self, goal):
        self.left = goal
    def reset(self, answer, seed):
        return f"Count to {answer}.", {}
    async def step(self, action):
        self.left -= 1
        return {"left": self.left}, 0.5, not self.left, False, {"last": action}
    def close(self):
        note("closed")

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]

def on_openai(base_url, api_key, messages, stream):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    while True:
        given = {"model": "any", "messages": messages, "tools": TOOLS, "temperature": 0}
        if stream:
            with client.chat.completions.stream(**given) as events:
                note(json.dumps([each.delta for each in events if each.type == "content.delta"]))
                choice = events.get_final_completion().choices[0]
        else:
            choice = client.chat.completions.create(**given).choices[0]
        messages.append(choice.message)
        if choice.finish_reason != "tool_calls":
            return float(choice.message.content == "It is 7 \\u20ac.")
        for call in choice.message.tool_calls:
            result = str(sum(json.loads(call.function.arguments).values()))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

async def probes(episode):
    client = openai.AsyncOpenAI(base_url=episode.base_url, api_key="x", max_retries=0)
    stranger = client.with_options(base_url=episode.base_url.replace("/v1", "0/v1"))
    found = episode.info["found"] = [(await client.models.list()).data[0].id]
    good = {"model": "any", "messages": episode.messages}
    bad = [{"n": 2}, {"messages": []}, {"max_tokens": 0}, {"messages": [{}], "stream": True}]
    for asked, changes in [(stranger, {}), *((client, each) for each in bad)]:
        try:
            await asked.chat.completions.create(**good | changes)
        except openai.APIStatusError as error:
            found.append(error.status_code)
    reply = await client.chat.completions.create(**good, stop="cd")
    found += [reply.choices[0].message.content, reply.usage.completion_tokens]
    chunks = await client.chat.completions.create(**good, stop="cd", stream=True)
    found.append("".join([each.choices[0].delta.content or "" async for each in chunks]))

async def uses_tools(episode):
    messages = episode.messages
    while (reply := await episode.generate(messages)).tool_calls:
        messages += [reply.message, *await asyncio.gather(*map(episode.call, reply.tool_calls))]
    episode.info["content"] = [each["content"] for each in messages if "tool_calls" in each]
    return 1.0

def size(text: str) -> int:
    return len(text)

def marked(text):
    found = re.findall(r"(?:\\[CALL\\]|use )(\\w+)(?:\\[WITH\\]| on )(\\{.*?\\})", text)
    return [{"name": name, "arguments": arguments} for name, arguments in found]

def nap() -> str:
    time.sleep(0.1)
    return "awake"

async def sleeps_between(episode):
    while True:
        await episode.generate(max_new_tokens=1)
        await asyncio.sleep(0.1)

async def asks_in_vain(episode):
    await episode.generate()
    while True:
        with contextlib.suppress(ValueError):
            await episode.generate(max_new_tokens=0)

async def calls_forever(episode):
    reply = await episode.generate()
    while True:
        await episode.call(reply.tool_calls[0])

async def hangs_in_a_tool_meanwhile(episode):
    reply = await episode.generate()
    await asyncio.gather(episode.generate(), episode.call(reply.tool_calls[0]))

async def blocks(episode):
    await episode.generate()
    time.sleep(0.2)
    await episode.generate()
    return 1.0

crowd = threading.Barrier(48)

async def needs_a_thread(episode):
    await episode.generate()
    await asyncio.to_thread(crowd.wait, 20)
    return 1.0

def impatient(base_url, messages, stream, retries):
    client = openai.OpenAI(base_url=base_url, api_key="x", timeout=1, max_retries=retries)
    got = client.chat.completions.create(model="any", messages=messages, stream=stream)
    parts = [each.choices[0].delta for each in got] if stream else [got.choices[0].message]
    return float("".join(each.content or "" for each in parts) == "Hi.")

async def posts(episode, requests, give_up_s=None):
    found = episode.info["found"] = []
    async with aiohttp.ClientSession() as session:
        async def post(more):
            body = io.BytesIO(json.dumps({"messages": episode.messages} | more).encode())
            async with session.post(episode.base_url + "/chat/completions", data=body) as response:
                said = await response.json()
                return said["choices"][0]["message"] if response.ok else said["error"]["message"]
        if give_up_s:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(post({}), give_up_s)
            await asyncio.sleep(0.1)
        for more in requests:
            if more.pop("long", None):
                more["metadata"] = {"x": "x" * (17 << 20)}
            found.append(await post(more))
    return 1.0

@functools.cache
def shared_client():
    return openai.AsyncOpenAI(api_key="x")

async def shares_a_client(base_url, messages):
    chat = shared_client().with_options(base_url=base_url).chat.completions
    answer = await chat.create(model="any", messages=messages)
    return float(answer.choices[0].message.content == "Hi.")

async def keeps_results(episode):
    calls = (await episode.generate()).tool_calls
    episode.info["results"] = [(await episode.call(each))["content"] for each in calls]
    return 1.0

def gives(what: str):
    return eval(what)

Image = type("Image", (), {"__module__": "PIL.Image"})

def draws() -> Image: ...

def streams(a: int):
    yield a

def takes_any(**given: int): ...

def in_brackets(text):
    return [{"name": "add", "arguments": {"a": int(text[1])}}] if text[0] == "[" else []
'''
