"""Groups played against a scripted engine, with a real tokenizer and a template like Qwen3's."""

import asyncio
import json
import re
import time
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tailrace.core.plan import RunPlan
from tailrace.dataflow import messages as m
from tailrace.dataflow.wire import Codec
from tailrace.engines.protocol import Chunk, RequestError
from tailrace.rollout.episodes import EpisodeRunner
from tailrace.rollout.images import Images
from tailrace.rollout.worker import GroupRunner
from tailrace.staleness.store import Store
from tests.support.agent_code import SOURCE
from tests.support.models import make_model
from tests.support.plans import plan_for

END = 2
# It knows tools, and shows reasoning only after the user's last message.
TEMPLATE = """
{%- set last = namespace(user=0) %}
{%- for m in messages if true %}{% if m.role == "user" %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{%- if tools %}{{ "<|im_start|>system\\n" }}
{%- for t in tools %}{{ t.function.name + " " }}{% endfor %}{{ "<|im_end|>\\n" }}{% endif %}
{%- for m in messages %}
{%- if m.role == "tool" %}
{{- "<|im_start|>user\\n<tool_response>" + m.content + "</tool_response><|im_end|>\\n" }}
{%- else %}
{%- set shown = m.content if loop.index >= last.user else m.content.split("</think>")[-1] %}
{{- "<|im_start|>" + m.role + "\\n" + shown | trim }}
{%- for c in m.tool_calls or [] %}{{ "<tool_call>" + c.function | tojson + "</tool_call>" }}
{%- endfor %}{{ "<|im_end|>\\n" }}
{%- endif %}{% endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}
{%- if enable_thinking is false %}<think></think>{% endif %}{% endif %}
""".strip()
WITHOUT_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_chat_model(folder, template=TEMPLATE, special=(), context=2048):
    """Its tokenizer merges bytes, so most sampled ids change if decoded and encoded again."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator(["user\nassistant\nsystem think tool_call name arguments"], trainer)
    make_model(folder, vocab_size=330, max_position_embeddings=context)
    ends = {"eos_token": "<|im_end|>", "pad_token": "<pad>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **ends)
    tokenizer.save_pretrained(folder)
    return folder


def tool_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Speaker:
    """Says the answer of each turn a byte a token, and is interrupted after every fifth token.

    At the given counts of all its tokens it fails a request instead. Each of its first requests
    holds up all for its `queued_s`.
    """

    def __init__(self, folder, answers, fails_at=(), pause_s=0, queued_s=(), end=END):
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        self.answers, self.fails_at, self.pause_s = answers, set(fails_at), pause_s
        self.made, self.requests, self.end = 0, [], end
        self.queued_s, self.free_at = list(queued_s), 0

    def spell(self, text):
        added = self.tokenizer.get_added_vocab()
        pieces = re.split(f"({'|'.join(map(re.escape, added))})", text)
        return [
            id for each in pieces for id in ([added[each]] if each in added else self._bytes(each))
        ]

    def _bytes(self, text):
        letters = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
        return self.tokenizer.convert_tokens_to_ids(list("".join(each for each, _ in letters)))

    async def generate(self, request):
        self.requests.append(request)
        if self.queued_s:
            self.free_at = max(self.free_at, time.monotonic()) + self.queued_s.pop(0)
        await asyncio.sleep(self.free_at - time.monotonic())
        turns = self.tokenizer.decode(request.ids).split("<|im_start|>assistant\n")
        whole = [*self.spell(self.answers[len(turns) - 2]), self.end]
        said = max(n for n in range(len(whole)) if n == 0 or request.ids[-n:] == whole[:n])
        for token in whole[said:][: request.max_new_tokens]:
            if self.made in self.fails_at:
                self.fails_at.remove(self.made)
                raise RequestError("the engine is busy")
            await asyncio.sleep(self.pause_s)
            self.made += 1
            yield Chunk([token], [-self.made], (self.made - 1) // 5)
            if self.made % 5 == 0:
                break
        yield Chunk([], [], self.made // 5, "interrupted")


def play(model, engine, size=1, recall_when=None, images=None, **overrides):
    """Row 0 as a group, attempt after attempt. Returns it as stored, and all that was sent."""
    plan = plan_for(model, reward__workers=1, **overrides)
    store, said, codec = Store(), [], Codec()
    store.open(0, 0, size)

    async def send(message):
        said.append(message := codec.decode(codec.encode(message)))
        match message:
            case m.Begin(_, _, episode, trajectory, policy, prompt, images):
                store.begin(0, episode, trajectory, policy, prompt, images)
            case m.Append(_, _, episode, trajectory, segment):
                assert store.append(0, episode, trajectory, segment)
            case m.Retract(_, _, episode, trajectory, kept):
                store[0].episodes[episode].trajectories[trajectory].retract(kept)
            case m.Called(_, _, episode, key, result):
                store.remember(0, episode, key, result)
            case m.Scored(_, _, episode, outcome):
                assert store.score(0, episode, outcome)

    async def main():
        runner = EpisodeRunner(RunPlan.of(plan), None, images or Images(f"{model}/images"))
        generators = runner.generators({"policy": engine})
        groups = GroupRunner(plan.recipe, runner, generators, runner.prompts(None, None), send)

        def attempt():
            return groups.run(codec.decode(codec.encode(m.Assign(store[0], 1))))

        try:
            await runner.start()
            if recall_when:
                first = asyncio.create_task(attempt())
                while not recall_when(said):
                    await asyncio.sleep(0.005)
                first.cancel()
                await asyncio.wait([first])
            await attempt()
            while getattr(said[-1], "retry", False):
                await attempt()
        finally:
            await runner.close()

    asyncio.run(main())
    return store[0], said


class Run:
    """Keys of `agent` go without their section, and functions without their file."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder
        (folder / "mine.py").write_text(SOURCE)

    def __call__(self, answers, engine=None, size=1, recall_when=None, row=None, **keys):
        self.engine = Speaker(self.model, answers, **engine or {})
        ids = self.engine.tokenizer.encode("assistant\n")
        row = {"prompt": "3 + 4?", "answer": 7, "ids": ids} | (row or {})
        (self.folder / "d").write_text(json.dumps(row))
        given = {"data__train": self.folder / "d", "rollout__max_new_tokens": 200}
        for key, value in ({"reward__fn": "length"} | keys).items():
            if key in ("fn", "environment", "reward__fn") and value:
                value = f"{self.folder}/mine.py:{value}"
            elif key == "tools":
                value = [n if n == "python" else f"{self.folder}/mine.py:{n}" for n in value]
            given[key if "__" in key else f"agent__{key}"] = value
        self.group, self.said = play(self.model, self.engine, size, recall_when, **given)
        self.episode = self.group.episodes[0]
        self.outcome = self.episode.outcome
        self.line = json.loads(self.outcome.readable.data)
        return self

    def texts(self, number=0):
        """The prompt, and then the policy's and the environment's turns."""
        trajectory, decode = self.episode.trajectories[number], self.engine.tokenizer.decode
        turns = groupby(trajectory.segments, lambda each: each.version is None)
        runs = [[t for segment in run for t in segment.tokens.ids()] for _, run in turns]
        return [decode(each) for each in [trajectory.prompt.ids(), *runs]]

    @property
    def observations(self):
        return [each["content"] for each in self.line["messages"] if each["role"] == "tool"]

    @property
    def last_prompt(self):
        """With the answer to it."""
        return "".join(self.texts(-1))

    @property
    def notes(self):
        return (self.folder / "notes").read_text().splitlines()
