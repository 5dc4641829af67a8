"""The dashboard in a real browser: of the daemon, of `tailrace train` and of `tailrace view`."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from tailrace.core.checkpoint import joint_checkpoints
from tailrace.core.errors import RunError
from tailrace.core.rundir import RunDir, read_lines
from tailrace.daemon.store import JobEntry, JobStore
from tailrace.web import records
from tailrace.web.runs import LAST_LOOK_S, RunServer
from tests.support.daemon import Daemon, fetch
from tests.support.processes import addresses, marked
from tests.support.runs import Job

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
STORED = Path(__file__).parents[1] / "stored"
OLD_JOBS, SAMPLES, SAVED, HANGS_AFTER = 3000, 72, 5, 9
FIRST, HEIR = OLD_JOBS + 1, OLD_JOBS + 2
MARKUP = '<img src=x onerror="document.title=1">'
NOTE = f"{MARKUP} {'a long note ' * 60}and its end"
SECRET = "correct-horse-battery"
CODE = f"""
import os, pathlib, time

SIGNS = pathlib.Path(os.environ["SIGNS"])
METRICS = SIGNS / "daemon/home/jobs/{FIRST}/run/metrics.jsonl"
while (SIGNS / "hold").exists():
    time.sleep(0.05)

async def play(episode):
    await episode.generate()
    await episode.generate("z", policy="checker")

def score(sample, api_key):
    number = sample.row["number"]
    is_heir = (SIGNS / "heir").exists()
    return {{"reward": sum(sample.tokens) % 7, "checker": 0.5, "heir": is_heir, "why": {NOTE!r}}}

def loss(tokens, config):
    if METRICS.exists() and METRICS.read_text().count("elapsed_s") == {HANGS_AFTER}:
        time.sleep(0 if (SIGNS / "heir").exists() else 1000)
    if (SIGNS / "break").exists():
        raise ValueError("the loss is broken")
    return -tokens.advantages * tokens.ratio
"""
RECIPE = f"""
agent.fn = "parts.py:play"
reward = {{ fn = "parts.py:score", args.api_key = "{SECRET}", workers = 1 }}
data.eval = "held.jsonl"
algorithm.loss = "parts.py:loss"
train.groups_per_step = {SAMPLES // 4}
train.steps = 100000
train.lr = 0.001
checkpoint.every = {SAVED}
run.record_samples = true
policies.checker = {{ rollout.max_new_tokens = 2 }}
"""


def open_page(page, daemon, place=""):
    page.goto(f"{daemon.url}/#token={daemon.token}&{place}")


def lines(path):
    return [json.loads(each) for each in read_lines(path)]


def plotted_steps(page, chart="Reward"):
    card = page.locator("#curves section", has=page.get_by_text(chart, exact=True))
    steps = card.locator(".hover").evaluate_all("all => all.map(each => each.dataset.step)")
    return sorted(map(int, steps))


def with_old_jobs(daemon):
    daemon.home.mkdir()
    with closing(JobStore(daemon.home / "jobs.sqlite")) as store:
        store._database.execute("BEGIN")
        for id in range(1, OLD_JOBS + 1):
            fields = {"id": id, "name": f"old-{id}", "run_dir": f"{daemon.home}/jobs/{id}/run"}
            job = records.Job(**fields, state="cancelled", submitted_at=id, ended_at=id)
            job.env = ["FORGOTTEN"]
            store.put(JobEntry(job))
        store._database.execute("COMMIT")
    return daemon


@pytest.fixture(scope="module")
def story(tmp_path_factory, tiny, browser):
    """A job of two policies hangs, and is killed by the page's buttons. They then resume it, and
    cancel it while it starts. A second job goes on from its checkpoint, which rolls back the first
    one's last steps, until the loss raises.

    The evaluation set lacks a column that the reward reads, and the checker's rewards are equal.
    """
    folder = tmp_path_factory.mktemp("dashboard")
    job, seen = Job(folder / "job", tiny()), SimpleNamespace()
    (job.folder / "parts.py").write_text(CODE)
    (job.folder / "held.jsonl").write_text('{"prompt": "a", "answer": "held out"}\n')
    job.recipe.write_text(job.recipe.read_text().replace("reward.fn", "# reward.fn") + RECIPE)
    daemon = with_old_jobs(Daemon(folder / "daemon", {"SIGNS": str(folder)}))
    with closing(daemon), closing(browser.new_page()) as page:
        daemon.start("--cpus=2").submit(job, name="first")
        open_page(page, daemon)
        run_dir = RunDir(daemon.wait_for_step(FIRST, HANGS_AFTER).run_dir)
        daemon.wait_for(lambda: list(joint_checkpoints(run_dir)))
        page.get_by_role("button", name="Cancel").click()
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Kill").click()
        seen.killed = daemon.client.wait(FIRST, 300)
        (folder / "hold").touch()
        page.get_by_role("button", name="Resume").click()
        daemon.wait_for(lambda: daemon.client.status(FIRST).starts == 2)
        page.get_by_role("button", name="Cancel").click()
        seen.first = daemon.client.wait(FIRST, 300)
        (folder / "hold").unlink()
        seen.steps, seen.examples = lines(run_dir.metrics), lines(run_dir.examples)

        (folder / "heir").touch()
        daemon.submit(job, "train.lr=0.002", f"run.dir={run_dir.path}", name="heir")
        daemon.wait_for_step(HEIR, len(seen.steps) + 1)
        (folder / "break").touch()
        seen.heir = daemon.client.wait(HEIR, 300)
        seen.daemon, seen.run_dir = daemon, run_dir
        yield seen


def test_the_buttons_cancel_resume_and_kill_and_a_refusal_is_shown(story, page):
    assert (story.first.state, story.first.starts) == ("cancelled", 2)
    assert story.killed.summary.startswith("Killed")
    open_page(page, story.daemon, "job=7")
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#refused")).to_contain_text("needs its variable FORGOTTEN")


def test_elapsed_time_goes_on_across_a_resume(story, page):
    steps = lines(story.run_dir.metrics)
    times, after = [each["elapsed_s"] for each in steps], steps[SAVED]
    assert steps[:SAVED] == story.steps[:SAVED] and times == sorted(times)
    assert after["elapsed_s"] - after["step_s"] > story.steps[-1]["elapsed_s"]
    minutes, seconds = divmod(int(after["elapsed_s"]), 60)
    output = "".join(story.daemon.client.logs(HEIR))
    assert re.search(rf"\[{minutes}:{seconds:02}\] step +{after['step']}/", output)
    open_page(page, story.daemon, f"job={HEIR}")
    expect(page.locator("#title")).to_contain_text(" in ")
    count, unit = re.search(r" in (\d+) (s|min)", page.inner_text("#title")).groups()
    assert (int(count) + 1) * {"s": 1, "min": 60}[unit] > times[-1]


def test_an_earlier_job_keeps_its_own_curves_samples_and_settings(story, page):
    last = HANGS_AFTER
    own = [each for each in story.examples if each["step"] == last]
    assert all(e["extras"]["heir"] for e in lines(story.run_dir.examples) if e["step"] == last)
    open_page(page, story.daemon, f"job={FIRST}")
    expect(page.locator("#summary")).to_contain_text("A later job has continued this run")
    expect(page.locator("#resume")).to_be_hidden()
    expect(page.locator("#settings div", has_text="train.lr").first).to_have_text("train.lr0.001")
    expect(page.locator(".sample").first).to_be_visible()
    assert plotted_steps(page, "Entropy") == [each["step"] for each in story.steps]
    url, token = f"{story.daemon.url}/jobs/{FIRST}", story.daemon.token
    curves = json.loads(fetch(f"{url}/curves", token)[1])["steps"]
    assert [each["step_s"] for each in curves] == [each["step_s"] for each in story.steps]
    samples = json.loads(fetch(f"{url}/samples/{last}?limit=256", token)[1])["samples"]
    assert samples == own and not any(each["extras"]["heir"] for each in own)
    for step in (1, last):  # One that the jobs share, and one that was rolled back.
        page.fill("#step", str(step))
        page.press("#step", "Enter")
        first = [each for each in story.examples if each["step"] == step][:20]
        texts = ["".join(passage["text"] for passage in each["passages"]) for each in first]
        expect(page.locator(".sample .answer")).to_have_text(texts)


def test_settings_are_shown_without_secrets_and_two_jobs_are_compared(story, page):
    open_page(page, story.daemon, f"job={HEIR}")
    settings = page.locator("#settings")
    expect(settings).to_contain_text("train.lr0.002")
    expect(settings).to_contain_text("reward.args.api_key<hidden")
    expect(settings).not_to_contain_text("staleness.bound")
    page.get_by_label("with defaults").check()
    expect(settings).to_contain_text("staleness.bound")
    assert SECRET not in page.content()
    for id in (FIRST, HEIR):
        page.get_by_label(f"Compare job {id}").check()
    page.get_by_role("button", name="Compare 2 jobs").click()
    expect(page.locator("#differences tr")).to_have_text(
        [
            f"first (job {FIRST})heir (job {HEIR})",
            "train.lr0.0010.002",
            "policies.checker.train.lr0.0010.002",
        ]
    )
    expect(page.locator("#results")).to_contain_text("statecancelledfailed")
    expect(page.locator("#overlaid section").first.locator("polyline")).to_have_count(4)
    printed = story.daemon.command("compare", FIRST, HEIR, "--json")
    assert printed["settings"][0] == {"name": "train.lr", "values": [0.001, 0.002]}


def test_the_second_policy_has_its_curves_and_samples(story, page):
    open_page(page, story.daemon, f"job={HEIR}")
    page.locator("#policies a", has_text="checker").click()
    expect(page.locator("#tiles .card b").first).to_have_text("0.5")
    page.click("#earlier")
    expect(page.locator(".sample > b")).to_have_text(["reward 0.5"] * 20)
    steps = lines(story.run_dir.of("checker").metrics)
    assert plotted_steps(page, "Answer length") == [each["step"] for each in steps]
    expect(page.locator("#curves title", has_text="trained: 0.5")).to_have_count(len(steps))


def test_all_samples_can_be_paged_through_with_their_answers_and_whole_notes(story, page):
    open_page(page, story.daemon, f"job={HEIR}")
    page.locator("#curves .hover[data-step='1']").last.click()
    expect(page.locator("#sample-count")).to_have_text(f"1 to 20 of {SAMPLES}")
    for first in (21, 41, 61):
        page.get_by_label("Next samples").click()
        expect(page.locator("#sample-count")).to_contain_text(f"{first} to")
    expect(page.locator(".sample")).to_have_count(SAMPLES - 60)
    expect(page.locator(".sample").last.locator("dt, dd")).to_have_text(
        ["right answer", "a", "why", NOTE]
    )
    page.locator(".sample").last.get_by_text("Messages").click()
    expect(page.locator(".sample details dt")).to_have_text(["user", "assistant"])
    page.select_option("#order", "highest")
    rewards = sorted((e["reward"] for e in story.examples if e["step"] == 1), reverse=True)
    expect(page.locator(".sample > b")).to_have_text([f"reward {e:g}" for e in rewards[:20]])
    assert page.locator("img").count() == 0


def test_a_failed_job_opens_on_the_samples_of_the_step_that_failed(story, page):
    assert "the loss is broken" in story.heir.summary
    failed = story.run_dir.steps() + 1
    open_page(page, story.daemon, f"job={HEIR}")
    expect(page.locator("#unfinished")).to_contain_text(f"failed before step {failed} was complete")
    expect(page.locator("#step")).to_have_value(str(failed))
    expect(page.locator(".sample").first).to_contain_text("its step has not ended")


def test_failing_evaluations_and_equal_rewards_are_plain_to_see(story, page):
    open_page(page, story.daemon, f"job={HEIR}")
    entry = page.locator("#jobs a", has_text="heir")
    expect(entry.locator(".bad")).to_have_text(["⚠ Evaluations fail", "⚠ Nothing is learned"])
    expect(page.locator("#title")).to_contain_text("unhealthy")
    equal = page.locator("#warnings .notice", has_text="Nothing is learned")
    expect(equal).to_contain_text(re.compile(r"\(checker\).*same reward \(0.5.*partial credit"))
    failing = page.locator("#warnings .notice", has_text="Evaluations fail (policy)")
    expect(failing).to_contain_text(re.compile("KeyError: 'number'.*tailrace check"))
    expect(page.locator("#curves .failure").first).to_be_visible()
    failing.get_by_role("button").click()
    expect(page.locator(".traceback")).to_contain_text('number = sample.row["number"]')
    expect(page.locator(".sample dd")).to_have_text(["held out"])
    assert "warning: Nothing is learned (policy checker)" in story.daemon.command("status", HEIR)


def test_every_job_of_thousands_is_in_the_list(story, page):
    open_page(page, story.daemon)
    expect(page.locator("#job-count")).to_have_text("1 to 50 of 3,002")
    page.get_by_label("Next jobs").click()
    expect(page.locator("#jobs b").first).to_have_text(f"old-{HEIR - 50}")
    page.get_by_label("Page of jobs").fill("61")
    page.keyboard.press("Enter")
    expect(page.locator("#jobs b")).to_have_text(["old-2", "old-1"])
    page.fill("#search", "OLD-123")
    expect(page.locator("#jobs b")).to_have_count(11)
    page.locator("#jobs a").last.click()
    expect(page.locator("#title h1")).to_have_text("old-123")


class OtherSite(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<form method=post enctype=text/plain></form>")

    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path):
    """The server of a `tailrace train` that has not been entered, its address and its token."""
    run_dir = RunDir(tmp_path / "a run")
    run_dir.path.mkdir()
    run_dir.token.touch(0o600)
    run_dir.token.write_text(token := "a" * 20)
    server = RunServer(0, run_dir)
    return server, server.metrics_url.removesuffix("/metrics"), token


def test_a_page_of_another_site_can_neither_cancel_nor_resume(story, served, page):
    daemon, (server, url, token) = story.daemon, served
    with server, ThreadingHTTPServer(("127.0.0.1", 0), OtherSite) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        other = f"http://127.0.0.1:{site.server_port}"
        for base, key, path in (
            (url, token, "jobs/1/cancel"),
            (daemon.url, daemon.token, f"jobs/{HEIR}/resume"),
        ):
            page.goto(f"{base}/#token={key}")  # The user has the dashboard open.
            expect(page.locator("#title h1")).to_be_visible()
            page.goto(other)
            outcomes = page.evaluate(
                """([url, token]) => Promise.all([
                    { mode: "no-cors", credentials: "include" },
                    { headers: { authorization: `Bearer ${token}` } },
                ].map((options) => fetch(url, { method: "POST", body: "{}", ...options })
                    .then((reply) => reply.type, () => "blocked")))""",
                [f"{base}/{path}", key],
            )
            assert outcomes[1] == "blocked" and outcomes[0] in ("opaque", "blocked")
            with page.expect_response(f"{base}/{path}") as posted:
                submit = "(form, url) => { form.action = url; form.submit() }"
                page.locator("form").evaluate(submit, f"{base}/{path}")
            assert posted.value.status == 401
            page.wait_for_url(f"{base}/{path}")
            # As behind a proxy that adds the token to every request.
            headers = {"authorization": f"Bearer {key}", "origin": other}
            assert page.request.post(f"{base}/{path}", headers=headers).status == 403
        site.shutdown()
        assert (server.job(1).state, daemon.client.status(HEIR).state) == ("running", "failed")
        assert json.loads(fetch(f"{url}/jobs/1/cancel", token, b"")[1])["state"] == "cancelling"


def test_the_page_of_train_cancels_with_a_checkpoint_and_says_how_to_see_the_run(job, page):
    job.start("train.steps=100000").wait_for_step(2)
    url = json.loads((job.dir / "run.json").read_text())["metrics_url"].removesuffix("/metrics")
    token = (job.dir / ".token").read_text()
    assert (fetch(f"{url}/jobs/1")[0], token in job.out) == (401, False)
    page.goto(f"{url}/#token={token}")
    expect(page.locator(".sample").first).to_be_visible()
    assert token not in page.url
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#farewell")).to_contain_text("The run has stopped")
    job.finish(status=130)
    expect(page.locator("#farewell code")).to_have_text(f"tailrace view {job.dir}")
    expect(page.locator("#offline")).to_be_empty()
    assert plotted_steps(page)[-1] == job.step()
    assert list(job.dir.glob(f"checkpoints/*-version-{job.step()}"))


@pytest.mark.slow
def test_the_page_of_train_says_that_the_run_is_done(job, page):
    job.start("train.steps=3", "reward.fn=reward.py:slow_until_released")
    job.wait_for((job.dir / ".token").exists)
    url = json.loads((job.dir / "run.json").read_text())["metrics_url"].removesuffix("/metrics")
    with page.expect_request(f"{url}/jobs/1/end"):
        page.goto(f"{url}/#token={(job.dir / '.token').read_text()}")
    (job.folder / "released").touch()
    job.finish()
    expect(page.locator("#farewell")).to_contain_text("The run is done")
    assert plotted_steps(page) == [1, 2, 3]


@pytest.mark.parametrize("error", [None, RunError("no room")])
def test_a_page_in_the_background_learns_how_the_run_ended(served, page, error):
    server, url, token = served
    page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")
    server.__enter__()
    page.goto(f"{url}/#token={token}")
    expect(page.locator("#title h1")).to_have_text("a run")
    began = time.monotonic()
    server.__exit__(None, error, None)
    assert time.monotonic() - began < LAST_LOOK_S - 1
    expect(page.locator("#farewell")).to_contain_text("has failed" if error else "is done")
    expect(page.locator("#summary")).to_have_text("no room" if error else "Done.")


def test_view_shows_stored_runs_and_changes_nothing(tmp_path, page):
    old = shutil.copytree(STORED / "format-1/run", tmp_path / "it's old")
    two = shutil.copytree(STORED / "daemon-policies/jobs/1/run", tmp_path / "two")
    before = {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
    command = [sys.executable, "-m", "tailrace", "view", old, two]
    env = os.environ | {"TAILRACE_TEST_VIEW": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as viewer:
        try:
            url, token = viewer.stdout.readline().strip().split("/#token=")
            assert addresses(marked("TAILRACE_TEST_VIEW", str(tmp_path))) == {"127.0.0.1"}
            assert fetch(f"{url}/jobs/1")[0] == fetch(f"{url}/metrics")[0] == 401
            assert fetch(f"{url}/jobs/1/cancel", token, b"")[0] == 404
            page.goto(f"{url}/#token={token}&job=2&policy=checker")
            expect(page.locator(".sample")).to_have_count(4)
            expect(page.locator("#settings")).to_contain_text("agent.args.style<hidden")
            page.locator("#jobs a", has_text="old").click()
            expect(page.locator("#samples")).to_have_text("No samples of this step.")
            expect(page.locator("#title")).to_contain_text("step 3 of 6")
            assert plotted_steps(page) == [0, 1, 2, 3]
            expect(page.locator("#heading button:visible")).to_have_count(0)
        finally:
            viewer.terminate()
    assert viewer.returncode == 0
    expect(page.locator("#offline")).to_contain_text("does not answer")
    assert shlex.split(page.inner_text("#offline").partition("again: ")[2])[2] == str(old)
    assert before == {each: each.stat().st_mtime_ns for each in tmp_path.rglob("*")}
