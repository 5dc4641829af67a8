"""A real Prometheus and a real browser, on a daemon whose job is running."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import pytest
from PIL import Image

from tailrace.core.metrics import SampleLine
from tailrace.core.rundir import RunDir
from tailrace.web.runs import RunServer
from tests.support.daemon import Daemon, fetch, fetch_reply
from tests.support.processes import free_port, wait_until
from tests.support.runs import Job

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
DEPLOY = Path(__file__).parents[2] / "deploy"
MARKUP = '<img src=x onerror="document.title=1">\\</script>'


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("monitoring")
    job = Job(folder / "job", tiny())
    rows = (json.dumps({"prompt": MARKUP, "number": n}) for n in range(8))
    (job.folder / "rows.jsonl").write_text("\n".join(rows))
    with closing(Daemon(folder / "daemon")) as daemon:
        daemon.start("--cpus=1").submit(
            job,
            "train.steps=100000",
            f"data.eval={job.folder}/rows.jsonl",
            "rollout.max_new_tokens=40",
            "engine.max_sequences=12",
            "staleness.bound=3",
            name=MARKUP,
        )
        daemon.submit(job, name="second")
        daemon.wait_for_step(1, 3)
        yield daemon


@pytest.fixture
def prometheus(daemon, tmp_path):
    """Asks a Prometheus that has the files of `deploy/`."""
    settings = (DEPLOY / "prometheus.yml").read_text()
    settings = settings.replace("7800", str(daemon.port)).replace("15s", "1s")
    (tmp_path / "prometheus.yml").write_text(settings)
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    address = f"127.0.0.1:{free_port()}"
    options = "--config.file=prometheus.yml", "--storage.tsdb.path=data"

    def ask(route, **query):
        try:
            status, body = fetch(f"http://{address}/api/v1/{route}?{urlencode(query)}")
        except OSError:
            return {}
        assert status in (200, 503), body
        return json.loads(body)["data"] if status == 200 else {}

    command = ["prometheus", *options, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            yield ask
        finally:
            server.kill()


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_passes_the_metrics_and_the_rules(daemon):
    metrics = fetch(f"{daemon.url}/metrics")[1]
    assert 'tailrace_jobs{state="queued"} 1.0' in metrics
    promtool("check", "metrics", text=metrics)
    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


def test_each_query_of_the_board_and_each_metric_of_the_rules_has_data(prometheus):
    def found(query):
        query = query.replace("$job", ".*").replace("$__rate_interval", "1m")
        series = prometheus("query", query=query).get("result", [])
        return [each for each in series if each["value"][1] != "NaN"]

    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    assert len(queries) > 20
    queries |= set(re.findall(r"tailrace_\w+", (DEPLOY / "alerts.yml").read_text()))
    wait_until(
        lambda: all(map(found, queries)), lambda: [q for q in queries if not found(q)], 60, 1
    )
    assert found("tailrace_version")[0]["metric"]["job_name"] == MARKUP
    assert float(found("rate(tailrace_trained_tokens_total[1m])")[0]["value"][1]) > 0
    rules = prometheus("rules")["groups"][0]["rules"]
    assert {(rule["health"], rule["state"] == "firing") for rule in rules} == {("ok", False)}


def test_the_dashboard_follows_a_run_and_shows_its_text_as_text(daemon, page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(daemon.url)
    for token, shown in (("wrong", "#refusal"), (daemon.token, "#tiles")):
        page.fill("#token", token)
        page.press("#token", "Enter")
        expect(page.locator(shown)).not_to_be_empty()
    expect(page.locator("#title h1")).to_have_text(MARKUP)
    expect(page.locator("#summary")).to_contain_text("bottleneck")
    expect(page.locator("#curves svg")).to_have_count(9)
    expect(page.locator("#timeline")).to_contain_text("engine 0")
    expect(page.locator("#ages .age")).to_have_count(4)
    expect(page.locator("#step")).not_to_have_value(page.input_value("#step"))

    def continued():
        steps = range(1, daemon.client.status(1).run.version)
        replies = (fetch(f"{daemon.url}/jobs/1/samples/{n}", daemon.token)[1] for n in steps)
        samples = (each for reply in replies for each in json.loads(reply)["samples"])
        return next((each for each in samples if len(each["passages"]) > 1), None)

    sample = daemon.wait_for(continued)
    page.fill("#step", str(sample["step"]))
    page.press("#step", "Enter")
    expect(page.locator("#versions")).to_contain_text(f"version {sample['passages'][0]['version']}")
    article = page.locator(".sample", has=page.locator(".passage + .passage")).first
    expect(article.locator(".passage")).to_have_text([each["text"] for each in sample["passages"]])
    colours = article.locator(".passage").evaluate_all(
        "all => all.map(each => getComputedStyle(each).backgroundColor)"
    )
    assert len(set(colours)) == len(sample["passages"])
    expect(article.locator(".prompt")).to_contain_text(MARKUP)
    page.click("#log summary")
    expect(page.locator("#output")).to_contain_text("step 1")
    assert page.locator("img").count() == 0

    page.click("#jobs a:has-text('second')")
    expect(page.locator("#summary")).to_have_text("Waiting for 1 CPU.")
    assert all(url.startswith(daemon.url) and daemon.token not in url for url in asked)


def test_a_samples_images_are_shown_in_order_and_fetched_once(tmp_path, page):
    run_dir, asked = RunDir(tmp_path), []
    run_dir.images.mkdir()
    for name, width in (("a.png", 30), ("b.jpg", 50)):
        Image.new("RGB", (width, 300)).save(run_dir.images / name)
    line = SampleLine(1, 0, 0, "trained", "", [], 1.0, {}, finished=True, failure="")
    shown = msgspec.structs.replace(line, images=["b.jpg", MARKUP, "a.png", "b.jpg"])
    run_dir.examples.write_bytes(msgspec.json.Encoder().encode_lines([shown, line]))
    run_dir.token.touch(0o600)
    run_dir.token.write_text(token := "a" * 20)
    page.on("request", lambda request: asked.append(request.url))
    with RunServer(0, run_dir) as server:
        page.goto(f"{server.metrics_url.removesuffix('/metrics')}/#token={token}")
        expect(images := page.locator("img")).to_have_count(3)
        for number, width in enumerate((50, 30, 50)):
            expect(images.nth(number)).to_have_js_property("naturalWidth", width)
        expect(page.locator(".images")).to_have_text(["image 2 is missing"])
        images.first.click()
        for _ in range(2):  # Refreshes, which leave the enlarged image as it is.
            page.wait_for_event("request", lambda request: "/curves" in request.url)
        expect(images.first).to_have_js_property("height", 300)
    assert sum(url.endswith("/images/b.jpg") for url in asked) == 1


def test_the_daemon_gives_an_image_only_for_the_job_that_has_it(daemon):
    (folder := RunDir(daemon.client.status(1).run_dir).images).mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    replies = (fetch_reply(f"{daemon.url}/jobs/{id}/images/a.png", daemon.token) for id in (1, 2))
    kinds = [(status, headers["content-type"]) for status, headers, _ in replies]
    assert kinds == [(200, "image/png"), (404, "application/json")]
