"""Images from rows, tools and environments: what is read, what is refused, and the exact ids."""

import asyncio
import base64
import csv
import functools
import http.server
import io
import json
import os
import threading
import time

import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from pyarrow import parquet

from tailrace.core.checkpoint import InFlightGroup, Snapshot, encode_snapshot
from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.core.records import EpisodeRecord, Group, image_mark, image_size
from tailrace.core.rundir import RunDir
from tailrace.dataflow import messages as m
from tailrace.dataflow.images import (
    SWEEPS_KEPT,
    Sweeper,
    answer_read_image,
    name_of,
    names_in,
    write_image,
)
from tailrace.models.processor import open_image
from tailrace.planning.preflight import check_data
from tailrace.rollout.data.dataset import Dataset
from tailrace.rollout.data.images import normalized, read_image, upright_size
from tailrace.rollout.data.messages import for_rewards
from tailrace.rollout.episodes import chat_of
from tailrace.rollout.images import Images, measured
from tailrace.staleness.store import Store, masked
from tests.support import vision
from tests.support.agents import Speaker, play, tool_call
from tests.support.plans import plan_for


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


A, B = vision.picture(0), vision.picture(1, (40, 70))
A_PNG, B_PNG = file_of(A), file_of(B)
A_BASE64 = base64.b64encode(A_PNG).decode()
A_URL = f"data:image/png;base64,{A_BASE64}"
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def asks(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else [*content]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def build(family, template=None):
        return vision.build(tmp_path_factory.mktemp(family), family, template)

    return build


@pytest.fixture
def saved(tmp_path):
    """Writes rows beside `a.png` and `b.png`, and returns the file."""
    (tmp_path / "a.png").write_bytes(A_PNG)
    (tmp_path / "b.png").write_bytes(B_PNG)

    def save(*rows, kind="jsonl"):
        path, rows = tmp_path / f"rows.{kind}", [each | {"answer": "a"} for each in rows]
        if kind == "parquet":
            parquet.write_table(pa.Table.from_pylist(rows), path)
        elif kind == "csv":
            with path.open("w") as file:
                csv.writer(file).writerows([rows[0], *(each.values() for each in rows)])
        else:
            path.write_text("".join(json.dumps(each) + "\n" for each in rows))
        return path

    return save


def recipe_of(path, model="unused", **keys):
    given = {"model": {"name": str(model)}, "data": {"train": str(path)}, "reward": {"fn": "exact"}}
    return load_recipe(given, {key.replace("__", "."): value for key, value in keys.items()})


@pytest.mark.parametrize(
    ("kind", "row", "shown"),
    [
        ("jsonl", {"prompt": "Q", "image": A_URL}, "AQ"),
        ("jsonl", {"prompt": asks("Q"), "images": ["a.png", "b.png"]}, "ABQ"),
        ("jsonl", {"prompt": asks(text("Q"), SLOT), "image": A_BASE64}, "QA"),
        ("jsonl", {"question": "Q<image>R<image>", "Images": ["b.png", {"url": A_URL}]}, "QBRA"),
        ("jsonl", {"prompt": asks({"type": "image_url", "image_url": {"url": A_URL}})}, "A"),
        ("jsonl", {"prompt": asks(SLOT | {"path": "b.png"}, SLOT), "image": "a.png"}, "BA"),
        ("parquet", {"prompt": asks("<image>Q"), "images": [{"bytes": A_PNG, "path": "x"}]}, "AQ"),
        (
            "parquet",
            {"prompt": asks(SLOT, text("Q")), "image": {"bytes": None, "path": "b.png"}},
            "BQ",
        ),
        ("parquet", {"prompt": asks(SLOT | {"image": A_PNG}, text("Q"))}, "AQ"),
        ("csv", {"prompt": "Q", "images": ["a.png", "b.png"]}, "ABQ"),
        ("csv", {"prompt": "Q", "image": {"bytes": A_PNG, "path": None}}, "AQ"),
    ],
)
def test_a_rows_images_reach_their_places(saved, kind, row, shown):
    item = Dataset.of(recipe_of(saved(row, kind=kind)))[0]
    letters = [{A_PNG: "A", B_PNG: "B"}[read_image(each, item.origin)] for each in item.images]
    parts = for_rewards(item.messages)[0]["content"]
    assert "".join(each.get("text") or letters[int(each["name"])] for each in parts) == shown


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "<image><image>", "images": ["a.png"]}, "2 placeholders.*has 1 image"),
        ({"prompt": "<image>", "images": []}, "1 placeholder.*has 0 images"),
        ({"prompt": asks(SLOT), "images": ["a.png", "b.png"]}, "1 placeholder.*has 2 images"),
        ({"prompt": asks(SLOT)}, "the row has none"),
        ({"prompt": "Q", "image": "c.png"}, "image 0: there is no file"),
        ({"prompt": "Q", "image": "rows.jsonl"}, "not a file in any of PNG"),
        ({"prompt": "Q", "images": ["a.png", A_URL[:200]]}, "image 1: it is damaged"),
        ({"prompt": "Q", "image": "huge.png"}, "pixels; scale it down"),
        ({"prompt": "Q", "picture": "a.png"}, 'set data.image_column="picture"'),
        ({"prompt": "Q", "image": "a.png", "video": "a.mp4"}, "column 'video'"),
        ({"prompt": asks({"type": "audio", "audio": "a.wav"})}, "not text or an image"),
    ],
)
def test_an_unusable_image_names_its_row(saved, tmp_path, row, cause):
    if row.get("image") == "huge.png":
        Image.new("1", (10_000, 10_000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match=rf"line 2 \(row 1\): .*{cause}"):
        check_data(recipe_of(saved({"prompt": "Q"}, row)), thorough=False)


def test_a_url_is_fetched_only_if_the_recipe_says_so(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    serve = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = saved({"prompt": "Q", "picture": f"http://127.0.0.1:{server.server_port}/a.png"})
        with pytest.raises(InputError, match="fetch_images=true"):
            check_data(recipe_of(rows, data__image_column="picture"), thorough=True)
        assert asked == []
        check_data(recipe_of(rows, data__image_column="picture", data__fetch_images=True), True)
        assert asked == ["/a.png"]
        server.shutdown()


def test_a_stored_image_is_upright_opaque_and_of_eight_bits():
    def seen(data):
        stored, size, _ = normalized(data)
        assert size == upright_size(data)
        assert normalized(stored)[0] == stored
        return open_image(io.BytesIO(stored))

    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    assert seen(file_of(A, exif=turned)).tobytes() == A.rotate(-90, expand=True).tobytes()
    assert seen(file_of(A, "JPEG", exif=turned)).size == A.size[::-1]
    assert seen(file_of(Image.new("RGBA", (4, 4)))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(file_of(Image.new("P", (4, 4)), transparency=0)).getpixel((0, 0)) == (255,) * 3
    (grey := Image.new("I;16", (4, 4), 20_000)).putpixel((1, 1), 60_000)
    assert seen(file_of(grey)).getpixel((0, 0)) == (85, 85, 85)


def expected_ids(tokenizer, messages):
    """What `transformers` makes of messages whose parts hold PIL images."""
    processor = tokenizer.processor.inner
    (ids,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    return list(map(int, ids))


def encoded(folder, rows, **keys):
    recipe = recipe_of(rows, folder, **keys)
    chat = chat_of(recipe, str(folder))
    item = measured(Dataset.of(recipe)[0], chat.tokenizer)
    return chat.encode(item), item, chat.tokenizer


SLOW_FAMILIES = [pytest.param(e, marks=pytest.mark.slow) for e in ("qwen3_5", "gemma4", "mistral3")]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3", "llava", *SLOW_FAMILIES])
def test_the_ids_are_those_of_the_models_processor(model, saved, family):
    row = {"system": "S", "prompt": "Q<image><image>R", "images": ["a.png", "b.png"]}
    ids, item, tokenizer = encoded(model(family), saved(row))
    shown = asks(text("Q"), SLOT | {"image": A}, SLOT | {"image": B}, text("R"))
    assert ids == expected_ids(tokenizer, [{"role": "system", "content": [text("S")]}, *shown])
    refs = tokenizer.images_in(item.messages[-1]["content"], ids)
    processor = tokenizer.processor
    for ref, image in zip(refs, [A, B], strict=True):
        alone = processor.inputs([image])["input_ids"][0].tolist()
        places = [at for at, id in enumerate(alone) if id == processor.placeholder_id]
        assert ids[ref.start : ref.stop] == alone[places[0] : places[-1] + 1]
        assert image_size(ref.name) == image.size


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_a_prompt_that_is_formatted_or_expanded_already_is_not_expanded_twice(model, saved, family):
    def ids_of(prompt):
        return encoded(model(family), saved({"prompt": prompt, "image": "a.png"}))[0]

    ids, _, tokenizer = encoded(model(family), saved({"prompt": "Q", "image": "a.png"}))
    formatted = tokenizer.inner.apply_chat_template(
        asks(SLOT, text("Q")), add_generation_prompt=True, tokenize=False
    )
    assert ids_of(tokenizer.decode(ids, special=True)) == ids
    assert ids_of(formatted) == ids
    assert ids_of(asks(formatted.partition("\n")[2].partition("<|im_end|>")[0])) == ids
    with pytest.raises(ValueError, match="the model's placeholder"):
        ids_of(asks(SLOT, text(f"What is {tokenizer.processor.placeholder}?")))


def test_the_plan_counts_an_images_tokens_and_refuses_what_has_no_effect(model, tiny, saved):
    rows, folder = saved({"prompt": "Q"}, {"prompt": "Q", "image": "a.png"}), model("idefics3")
    with pytest.raises(InputError, match=r"row 1\): the prompt is too long"):
        plan_for(folder, data__train=rows, data__max_prompt_tokens=40)
    whole = {"do_image_splitting": False}
    plan = plan_for(folder, data__train=rows, data__max_prompt_tokens=40, model__processor=whole)
    assert plan.model.processor == whole
    with pytest.raises(InputError, match=r"processor.do_image_spliting .*do_image_splitting"):
        plan_for(folder, data__train=rows, model__processor={"do_image_spliting": False})
    with pytest.raises(InputError, match=r"row 1\): the model reads only text"):
        plan_for(tiny(), data__train=rows)
    with pytest.raises(InputError, match=r"row 0\): the prompt has <image>, and the row has no"):
        plan_for(
            folder, data__train=saved({"prompt": "<image>"}, {"prompt": "Q", "image": "a.png"})
        )


CODE = """
import openai
from pathlib import Path
from PIL import Image

HERE = Path(__file__).parent

def look() -> list:
    "Looks."
    with (HERE / "calls").open("a") as file:
        file.write("x")
    return ["See <|image_pad|>", Image.open(HERE / "b.png")]

def quote() -> dict:
    "Quotes."
    return {"type": "image", "image": str(HERE / "b.png")}

class Screen:
    def reset(self):
        self.left = 2
        return Image.open(HERE / "b.png")
    def step(self, answer):
        self.left -= 1
        return {"screen": Image.open(HERE / "b.png")}, 1, not self.left

async def chat(base_url, messages):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="x") as client:
        for _ in range(2):
            reply = await client.chat.completions.create(model="policy", messages=messages)
            said = {"role": "assistant", "content": reply.choices[0].message.content}
            messages = [*messages, said, messages[0]]
    return 1
"""
WITHOUT_TOOL_IMAGES = vision.FAMILIES["qwen2_5_vl"]["template"].replace(
    "part.type == 'image'", "part.type == 'image' and m.role != 'tool'"
)


@pytest.fixture
def episode(model, saved, tmp_path):
    """Plays a row that has the image A, against an engine that is interrupted again and again."""
    (tmp_path / "mine.py").write_text(CODE)

    def run(answers, family="qwen2_5_vl", template=None, engine=None, recall_when=None, **agent):
        folder = model(family, template)
        run.engine = Speaker(folder, answers, end=0, **engine or {})
        keys = {f"agent__{key}": f"{tmp_path}/mine.py:{name}" for key, name in agent.items()}
        keys = {key: [each] if key == "agent__tools" else each for key, each in keys.items()}
        keys |= {"data__train": saved({"prompt": "Q", "image": "a.png"})}
        run.tokenizer = chat_of(recipe_of(keys["data__train"], folder), str(folder)).tokenizer
        images = Images(str(tmp_path / "images"))
        return play(folder, run.engine, 1, recall_when, images, rollout__max_new_tokens=99, **keys)[
            0
        ]

    return run


def pixels(folder, trajectory):
    return [open_image(folder / "images" / each.name).tobytes() for each in trajectory.all_images()]


def test_a_single_answer_keeps_its_image_in_every_request(episode, tmp_path):
    (record,) = episode(["A long <|image_pad|> answer"], engine={"fails_at": [7]}).episodes
    (trajectory,) = record.trajectories
    assert pixels(tmp_path, trajectory) == [A.tobytes()]
    assert {each.images for each in episode.engine.requests} == {trajectory.images}
    line, name = json.loads(record.outcome.readable.data), trajectory.images[0].name
    assert (line["prompt"], line["images"]) == ("[image]Q", [name])
    assert line["messages"][0]["content"] == [SLOT | {"name": name}, text("Q")]


@pytest.mark.parametrize("template", [None, WITHOUT_TOOL_IMAGES], ids=["in result", "after it"])
def test_a_tools_image_is_exact_through_a_restart_and_masking(episode, tmp_path, template):
    answers = ["<|image_pad|>" + tool_call("look"), "It is noise."]
    fails = {"fails_at": [len(tool_call("look")) + 6]}
    group = episode(answers, template=template, engine=fails, tools="look")
    (trajectory,) = group.episodes[0].trajectories
    assert not episode.engine.fails_at and (tmp_path / "calls").read_text() == "x"
    assert pixels(tmp_path, trajectory) == [A.tobytes(), B.tobytes()]
    refs, ids = trajectory.all_images(), trajectory.prompt.ids() + trajectory.tokens()
    assert episode.engine.requests[-1].images == refs
    pad = episode.tokenizer.processor.placeholder_id
    inside = [at for each in refs for at in range(each.start, each.stop)]
    assert {*inside, len(trajectory.prompt)} == {at for at, id in enumerate(ids) if id == pad}
    before = episode.tokenizer.decode(ids[: refs[1].start], special=True)
    assert before.rpartition("<|im_start|>")[2].startswith("user" if template else "tool")
    (store := Store()).restore(masked(group, 99))
    store.compact(0)
    (joined,) = store[0].trajectories()
    assert (len(joined.segments), joined.all_images()) == (1, refs)


@pytest.mark.parametrize(
    ("family", "agent", "later"),
    [("idefics3", {"environment": "Screen"}, [B, B]), ("gemma3", {"fn": "chat"}, [A])],
)
def test_observations_have_the_ids_of_the_whole_chat(episode, tmp_path, family, agent, later):
    (record,) = episode(["One", "Two"], family, **agent).episodes
    (trajectory,) = record.trajectories
    assert pixels(tmp_path, trajectory) == [each.tobytes() for each in [A, *later]]
    messages = json.loads(record.outcome.readable.data)["messages"][:-1]
    for each in messages:
        parts = [text(each["content"])] if each["role"] == "assistant" else each["content"]
        each["content"] = [
            SLOT | {"image": open_image(tmp_path / "images" / e["name"])} if "name" in e else e
            for e in parts
        ]
    ids = trajectory.prompt.ids() + trajectory.tokens()
    assert ids[: -len("Two") - 1] == expected_ids(episode.tokenizer, messages)


def test_stored_tokens_are_not_played_back_for_another_image(episode, tmp_path):
    def replace_image(said):
        if has_begun := any(isinstance(each, m.Append) for each in said):
            vision.picture(2).save(tmp_path / "a.png")
        return has_begun

    group = episode(["A long answer" * 3], engine={"pause_s": 0.005}, recall_when=replace_image)
    old, new = group.trajectories()
    assert (old.prompt, old.segments) == (new.prompt, [])
    assert pixels(tmp_path, new) == [vision.picture(2).tobytes()]


def test_a_path_in_a_tools_text_is_not_read(episode, tmp_path):
    (record,) = episode([tool_call("quote"), "Done"], tools="quote").episodes
    assert "no file or URL is read that text names" in record.outcome.score.detail
    assert len([*(tmp_path / "images").iterdir()]) == 1


def test_a_remote_workers_image_crosses_the_bus_once_and_another_can_get_it(tmp_path):
    sent = []

    async def send(message):
        sent.append(type(message))
        if isinstance(message, m.ImageFile):
            write_image(tmp_path / "run", message.name, message.data)
        else:
            answer = answer_read_image(tmp_path / "run", message)
            await m.handlers_of(second)[m.ImageFile](answer)

    async def main():
        names = await asyncio.gather(*(first.add([e], None) for e in [A_PNG, A_URL] * 4))
        assert len({name for (name,) in names}) == 1
        (part,) = await second.for_agent(image_mark(names[0][0]))
        assert part["image_url"]["url"] == A_URL
        assert await second.add([A_URL], None) == names[0]

    first, second = (Images(str(tmp_path / name), send) for name in "12")
    asyncio.run(asyncio.wait_for(main(), 30))
    assert sent == [m.ImageFile, m.ReadImage]


def test_only_old_images_that_nothing_names_are_swept(tmp_path):
    def group_with(name):
        return Group(0, 0, [EpisodeRecord(results={"call": ["See ", name, ""]})])

    run, names = RunDir(tmp_path), [name_of(bytes(n), (1, 1), "png") for n in range(5)]
    unused, in_flight, in_checkpoint, in_example, used_again = names
    for name in names:
        write_image(run.images, name, b"x")
        os.utime(run.images / name, (0, 0))
    (checkpoint := run.checkpoints / "0001-version-1").mkdir(parents=True)
    snapshot = Snapshot(flights=[InFlightGroup(group_with(in_checkpoint), 0, False)])
    (checkpoint / "state.msgpack").write_bytes(b"".join(encode_snapshot(snapshot)))
    run.examples.write_text(json.dumps({"images": [in_example]}))
    sweeper = Sweeper(run)
    for _ in range(SWEEPS_KEPT):
        sweeper.sweep(set())
        time.sleep(0.005)
    assert (run.images / unused).exists()
    write_image(run.images, used_again, b"x")
    sweeper.sweep(names_in([group_with(in_flight)]))
    assert {each.name for each in run.images.iterdir()} == set(names) - {unused}


@pytest.mark.parametrize(("name", "count"), [("imgs/a.avif", 1), ("imgs/0001", 1), ("org/task", 0)])
def test_a_path_is_not_taken_for_a_containers_name(saved, tmp_path, name, count):
    (tmp_path / "imgs").mkdir()
    (tmp_path / "imgs/0001").write_bytes(A_PNG)
    recipe = recipe_of(saved({"prompt": "Q", "image": name}), reward__fn="json:loads")
    assert len(Dataset.of(recipe)[0].images) == count
