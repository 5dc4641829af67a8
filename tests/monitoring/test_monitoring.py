"""A real Prometheus and a real browser, on a daemon whose job is running."""

import json
import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest

from tests.support.daemon import Daemon, fetch
from tests.support.processes import free_port, wait_until
from tests.support.runs import Job

playwright_api = pytest.importorskip("playwright.sync_api")
expect, sync_playwright = playwright_api.expect, playwright_api.sync_playwright
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
DEPLOY = Path(__file__).parents[2] / "deploy"
MARKUP = '<img src=x onerror="document.title=1">\\</script>'
expect.set_options(timeout=60_000)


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


@pytest.fixture
def page():
    flags = [
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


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
    expect(page.locator("#curves svg")).to_have_count(6)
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


def test_train_serves_the_dashboard_too_which_says_when_the_run_is_gone(job, page):
    job.start("train.steps=100000").wait_for_step(2)
    url = json.loads((job.dir / "run.json").read_text())["metrics_url"].removesuffix("/metrics")
    token = (job.dir / ".token").read_text()
    assert (fetch(f"{url}/jobs/1")[0], token in job.out) == (401, False)
    page.goto(f"{url}/#token={token}")
    expect(page.locator(".sample").first).to_be_visible()
    assert token not in page.url
    job.process.terminate()
    expect(page.locator("#offline")).to_contain_text("does not answer")
