// Draws the list of jobs and the figures of one job from the API's records.

const DEFAULT_POLICY = "policy";
const AGE_TONES = ["blue", "green", "amber", "purple", "red"];
const TONES = [...AGE_TONES, "teal", "pink", "grey"];
const PLACES = { trainer: 0, engine: 1, reward: 2, sender: 4 }; // Scoring stages come before the sender.
const ACTIVITIES = {
  blue: ["training", "computing"],
  green: ["generating", "evaluating"],
  amber: ["scoring"],
  purple: ["publishing", "sending", "updating"],
  red: ["loading", "saving", "exporting", "halting"],
};
const MEANINGS = {
  blue: "computing", green: "generating", amber: "scoring", purple: "moving weights",
  red: "loading, saving", grey: "waiting",
};

const hasEnded = (run) => ["done", "stopped", "failed"].includes(run.phase);
const pill = (state) => html("span", { class: `pill ${state}` }, state);
const counts = (values) =>
  Object.entries(values).filter(([, n]) => n).map(([name, n]) => `${number(n)} ${name}`).join(", ");
const total = (values) => Object.values(values).reduce((sum, value) => sum + value, 0);

const jobLink = (id, policy = DEFAULT_POLICY) =>
  `#job=${id}${policy === DEFAULT_POLICY ? "" : `&policy=${encodeURIComponent(policy)}`}`;
const viewCommand = ({ run_dir: path }) =>
  `tailrace view ${/^[\w@%+=:,./-]+$/.test(path) ? path : `'${path.replaceAll("'", "'\\''")}'`}`;

function showJobs(jobs, chosen, picked) {
  show("jobs", jobs.map(({ id, name, state, run, warnings }) => {
    const reward = run?.last_step && run.has_reward ? `, reward ${number(run.last_step.reward_mean)}` : "";
    const box = { type: "checkbox", value: id, "aria-label": `Compare job ${id}`, checked: picked.has(id) ? "" : null };
    return html("div", { "aria-current": id === chosen ? "page" : null }, html("input", box), html(
      "a", { href: jobLink(id) },
      html("b", { title: name }, name), pill(state),
      html("span", { class: "faint" }, `job ${id}${run ? `, step ${run.version}${reward}` : ""}`),
      [...new Set(warnings.map((each) => each.title))].map((title) => html("span", { class: "bad" }, `⚠ ${title}`))));
  }));
  showPicked(picked);
}

function showPicked({ size }) {
  $("compare").disabled = size < 2 || size > MAX_COMPARED;
  $("unpick").hidden = !size;
  show("compare", $("compare").disabled ? `Tick 2 to ${MAX_COMPARED} to compare` : `Compare ${size} jobs`);
}

function showHeading(job, info, policy) {
  const run = job.run, seconds = run ? run.earlier_s + run.updated_at - run.started_at : 0;
  document.title = `${job.name} · ${job.state} · Tailrace`;
  show(
    "title", html("h1", { title: job.run_dir }, job.name), pill(job.state),
    job.warnings.length > 0 && html("span", { class: "pill failed" }, "unhealthy"),
    run?.steps && [
      html("span", { class: "faint" }, `step ${run.version} of ${run.steps} in ${duration(seconds)}`),
      html("progress", { class: job.state, value: run.version, max: run.steps }),
    ]);
  $("cancel").hidden = info.read_only || !["queued", "running", "cancelling"].includes(job.state);
  $("resume").hidden = !info.daemon || !["cancelled", "failed"].includes(job.state) || job.is_continued;
  show("cancel", job.state === "cancelling" ? "Kill" : "Cancel");
  $("summary").className = job.summary.match(/^(Stalled|No word)/) ? "failed" : job.state;
  show("summary", job.summary,
    job.is_continued && " A later job has continued this run; this page shows what this job did.");
  show("warnings", job.warnings.map(({ title, cause, remedy, policy: whose }, n) => html(
    "div", { class: "notice failed" },
    html("b", {}, `⚠ ${title}${job.policies.length > 1 ? ` (${whose})` : ""}. `), cause,
    html("p", {}, `${remedy} `, html("button", { "data-warning": n }, "Show the samples")))));
  show("policies", job.policies.length > 1 && job.policies.map((name) =>
    html("a", { href: jobLink(job.id, name), "aria-current": name === policy ? "page" : null }, name)));
}

// The last thing that the page of `tailrace train` shows, since the command then exits.
function showFarewell(job) {
  const end = { done: "is done", failed: "has failed", cancelled: "has stopped" }[job.state];
  $("farewell").className = `notice ${job.state}`;
  show("offline");
  show("farewell", html("b", {}, `The run ${end}, and its command has ended. `),
    job.state !== "done" && "Run the same command to go on. ",
    job.run.steps > 0 && ["To see the run again: ", html("code", {}, viewCommand(job))]);
  for (const control of document.querySelectorAll("button, input, select")) control.disabled = true;
  $("policies").inert = true;
}

function showTiles(run) {
  const step = run.last_step, { counters } = run;
  const tile = (name, value, note) =>
    html("div", { class: "card" }, html("span", { class: "faint" }, name), html("b", {}, value),
      html("span", { class: "faint" }, note));
  const tokens = (name, rate, count) => hasEnded(run)
    ? tile(`${name} tokens`, number(count), "")
    : tile(`${name}/s`, number(rate), `${number(count)} tokens`);
  const filtered = step && step.reward_mean !== step.reward_mean_unfiltered;
  show(
    "tiles",
    run.has_reward && tile("Reward", number(step?.reward_mean),
      filtered ? `${number(step.reward_mean_unfiltered)} before filtering` : "latest step"),
    Number.isFinite(step?.teacher_kl) && tile("Teacher KL", number(step.teacher_kl), "latest step"),
    tokens("Generated", run.generated_per_s, counters.generated_tokens),
    tokens("Trained", run.trained_per_s, counters.trained_tokens),
    tile("Token age", number(step?.staleness_mean), `max ${number(step?.staleness_max)}, bound ${run.bound}`),
    tile("Continued", number(counters.continued_trajectories), "rollouts"),
    tile("Dropped groups", number(total(counters.drops)), counts(counters.drops)),
    tile("Restarts", number(total(run.restarts)), counts(run.restarts)));
}

const stepSeries = (steps, name, tone, value) => ({
  name, tone,
  points: steps.map((step) => [step.step, value(step)]).filter(([, y]) => Number.isFinite(y)),
});

// An evaluation with failed samples is marked, also if it has no result.
function evalSeries(evals, name, tone) {
  const own = evals.filter((each) => each.name === name);
  return {
    name, tone, dots: true,
    points: own.filter((each) => each.reward_mean !== null).map((each) => [each.version, each.reward_mean]),
    failures: own.filter((each) => each.reward_failures).map((each) => [each.version, each.reward_failures]),
  };
}

function showCurves({ steps, evals }, hasReward) {
  const of = (...line) => stepSeries(steps, ...line);
  const sets = [...new Set(evals.map((each) => each.name))].map((name, n) => evalSeries(evals, name, TONES[1 + (n % 6)]));
  const filtered = steps.some((step) => step.reward_mean !== step.reward_mean_unfiltered);
  const unfiltered = filtered ? [of("before filtering", "grey", (s) => s.reward_mean_unfiltered)] : [];
  const parts = [...new Set(steps.flatMap((step) => Object.keys(step.reward_extras)))].slice(0, TONES.length);
  const teacher = of("divergence", "blue", (s) => s.teacher_kl), any = (field) => steps.some((s) => s[field]);
  showCharts("curves", [
    hasReward && ["Reward", [...unfiltered, of("trained", "blue", (s) => s.reward_mean), ...sets]],
    hasReward && parts.length && ["Reward parts", parts.map((name, n) => of(name, TONES[n], (s) => s.reward_extras[name]))],
    teacher.points.length && ["Teacher KL", [teacher]],
    ["Trained tokens a second", [of("tokens/s", "blue", (s) => s.trained_tokens / s.step_s)]],
    ["Token age", [of("max", "grey", (s) => s.staleness_max), of("mean", "blue", (s) => s.staleness_mean)]],
    ["Answer length", [of("tokens", "blue", (s) => s.length_trained)]],
    ["Entropy", [of("entropy", "blue", (s) => s.entropy)]],
    ["Log-probability gap", [of("gap", "blue", (s) => s.logprob_gap)]],
    ["Gradient norm", [of("norm", "blue", (s) => s.grad_norm)]],
    ["Share of answers that ended", [of("share", "blue", (s) => s.finished_fraction)]],
    hasReward && ["Share of groups with equal rewards", [of("share", "blue", (s) => s.zero_advantage_groups / s.groups)]],
    any("reward_failures") && ["Failed rewards", [of("samples", "red", (s) => s.reward_failures)]],
  ].filter(Boolean), true);
}

// `charts` is [[title, series], ...].
function showCharts(id, charts, withLegends) {
  const width = parseFloat(getComputedStyle($(id)).gridTemplateColumns) - 30;
  show(id, charts.map(([title, series]) => html(
    "section", { class: "card" },
    html("div", { class: "bar" }, html("h2", {}, title),
      withLegends && (series.length > 1 || title === "Reward parts")
        && html("span", { class: "legend" }, series.map((s) => key(s.tone, s.name)))),
    lineChart(series, width, !title.match(/^(Reward|Evaluation)/)))));
}

function showTimeline(spans, seconds) {
  if (!spans.length) return show("timeline", html("p", { class: "faint" }, "Nothing is recorded."));
  const end = spans.reduce((time, span) => Math.max(time, span.end), 0);
  const start = Math.max(end - seconds, spans.reduce((time, span) => Math.min(time, span.start), end - 1));
  const tracks = new Map();
  spans.sort((a, b) => (PLACES[a.role] ?? 3) - (PLACES[b.role] ?? 3) || a.index - b.index);
  for (const span of spans) {
    const name = ["engine", "reward"].includes(span.role) ? `${span.role} ${span.index}` : span.role;
    if (!tracks.has(name)) tracks.set(name, { name, busy: 0, spans: [] });
    if (span.activity === "idle" || span.end <= start) continue;
    const tone = AGE_TONES.find((each) => ACTIVITIES[each].includes(span.activity)) ?? "grey";
    const track = tracks.get(name);
    track.spans.push({ ...span, tone });
    if (tone !== "grey") track.busy += span.end - Math.max(span.start, start);
  }
  const rows = [...tracks.values()].map((track) =>
    ({ ...track, note: `${percent(Math.min(1, track.busy / (end - start)))} busy` }));
  show("activities", Object.entries(MEANINGS).map(([tone, text]) => key(tone, text)));
  show("timeline", timelineChart(rows, start, end, $("timeline").clientWidth));
}

function showAges({ counters: { token_ages: ages }, bound }) {
  const all = total(ages), oldest = Math.max(bound, ...Object.keys(ages));
  const size = Math.ceil((oldest + 1) / 9), rows = [];
  for (let age = 0; age <= oldest; age += size) {
    const last = Math.min(oldest, age + size - 1);
    const tokens = Object.entries(ages).filter(([each]) => each >= age && each <= last);
    const share = total(Object.fromEntries(tokens)) / (all || 1);
    const bar = html("i", { class: AGE_TONES[age % AGE_TONES.length] });
    bar.style.width = percent(share);
    rows.push(html("div", { class: "age" }, html("span", {}, last > age ? `${age}–${last}` : `age ${age}`),
      bar, html("span", { class: "faint" }, percent(share))));
  }
  show("ages", rows);
}

function showStages(run) {
  const rows = {
    ...(hasEnded(run) ? {} : run.stages),
    "groups": counts(run.groups),
    "failed rewards": counts(run.counters.reward_failures),
  };
  show("stages", definitions(Object.entries(rows).filter(([, text]) => text)));
}
