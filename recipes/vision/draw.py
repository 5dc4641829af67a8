"""Writes train.jsonl and test.jsonl: pictures of one shape, whose colour is the answer."""

import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

PROMPT = "Say one word about this picture: its colour or its shape."
COLOURS = {
    "Red": (215, 35, 35),
    "Green": (35, 165, 55),
    "Blue": (35, 75, 215),
    "Yellow": (240, 220, 35),
}
SIDE = 96


def picture(colour: tuple[int, ...], rng: random.Random) -> str:
    """A polygon of about that colour and of any shape, size and place, as a data URL."""
    radius = rng.randint(SIDE // 3, SIDE // 2)
    x, y = (rng.randint(radius, SIDE - radius) for _ in range(2))
    shade = tuple(each + rng.randint(-15, 15) for each in colour)
    image, file = Image.new("RGB", (SIDE, SIDE), "white"), io.BytesIO()
    corners, angle = rng.choice((3, 4, 5, 6, 40)), rng.randrange(360)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), corners, angle, fill=shade)
    image.quantize(2).save(file, "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def rows(count: int, seed: int) -> list[dict[str, str]]:
    """`count` rounds of one row for each colour."""
    rng = random.Random(seed)
    return [
        {"prompt": PROMPT, "answer": name, "image": picture(colour, rng)}
        for _ in range(count)
        for name, colour in COLOURS.items()
    ]


if __name__ == "__main__":
    for name, each in (("train", rows(8, seed=0)), ("test", rows(8, seed=1))):
        lines = (json.dumps(row) + "\n" for row in each)
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(lines))
