"""The route that gives the dashboard a run's images."""

import io
from urllib.parse import quote

import pytest
from PIL import Image

from tailrace.core.rundir import RunDir
from tailrace.web.runs import RunServer
from tests.support.daemon import fetch_reply

RED = (200, 0, 0)
SCRIPT = b"<svg xmlns='http://www.w3.org/2000/svg'><script>alert(1)</script></svg>"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder of a run's images, and a function that asks the run's server for one."""
    run_dir = RunDir(tmp_path_factory.mktemp("run"))
    (folder := run_dir.images).mkdir()
    run_dir.token.touch(0o600)
    run_dir.token.write_text(token := "a token that is long enough")
    with RunServer(0, run_dir) as server:
        url = server.metrics_url.removesuffix("/metrics")
        yield folder, lambda name, key=token: fetch_reply(f"{url}/jobs/1/images/{name}", key)


@pytest.mark.parametrize(
    ("format", "size", "shown"),
    [("PNG", (30, 20), (30, 20)), ("JPEG", (3072, 1024), (768, 256)), ("TIFF", (8, 8), (8, 8))],
)
def test_an_image_comes_as_its_pixels_alone_and_needs_the_token(run, format, size, shown):
    folder, get = run
    Image.new("RGB", size, RED).save(file := io.BytesIO(), format)
    (folder / format).write_bytes(file.getvalue() + SCRIPT)
    status, headers, body = get(format)
    assert (status, headers["content-type"]) == (200, "image/png")
    assert headers["x-content-type-options"] == "nosniff" and SCRIPT not in body
    image = Image.open(io.BytesIO(body), formats=["PNG"])
    assert image.size == shown and image.getpixel((4, 4)) == pytest.approx(RED, abs=2)
    assert get(format, None)[0] == get(format, "wrong")[0] == 401


def test_nothing_but_the_folders_own_images_is_served(run):
    folder, get = run
    Image.new("RGB", (8, 8), RED).save(outside := folder.parent / "outside.png")
    (folder / "link.png").symlink_to(outside)
    (folder / "loop.png").symlink_to("loop.png")
    (folder / "drawing.svg").write_bytes(SCRIPT)
    (folder / "cut.png").write_bytes(outside.read_bytes()[:45])
    names = ["link.png", "loop.png", "drawing.svg", "cut.png", "absent", "..", "a\0", "a" * 300]
    names += ["../outside.png", "../.token", str(outside)]
    statuses = {name: get(quote(name, safe=""))[0] for name in names}
    assert statuses == dict.fromkeys(names, 404)
