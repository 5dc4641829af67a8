// A job's settings, and several jobs side by side.

const settingText = (value) =>
  value === null ? "unset" : typeof value === "string" ? value : JSON.stringify(value);
const resultText = (value) => Number.isInteger(value) ? value.toLocaleString("en")
  : typeof value === "string" ? value : number(value);

async function updateSettings(job) {
  const all = $("defaults").checked;
  await whenChanged("settings", [job.id, all, job.state, job.run?.started_at], async () => {
    try {
      const settings = (await ask(`jobs/${job.id}/settings`)).filter((each) => all || each.origin !== "default");
      show("settings", settings.map(({ key, value, origin }) => html(
        "div", { class: origin === "default" ? "faint" : null },
        html("span", {}, key), html("code", {}, settingText(value), origin === "derived" && " (derived)"))));
    } catch (error) {
      if (!(error instanceof Problem)) throw error;
      show("settings", html("p", { class: "faint" }, job.run?.steps ? error.message : "Not known yet."));
    }
  });
}

async function updateComparison(ids) {
  const jobs = await Promise.all(ids.map((id) => ask(`jobs/${id}`)));
  const facts = jobs.map(({ id, state, run }) => [id, state, run?.version, run?.evals, run?.started_at]);
  await whenChanged("comparison", [facts, innerWidth], async () => {
    const owners = jobs.flatMap((job, n) => job.policies.map((policy) => ({ job, n, policy })));
    const [{ names, settings, results }, ...curves] = await Promise.all([
      ask("compare", { job: ids }),
      ...owners.map(({ job, policy }) => ask(`jobs/${job.id}/curves`, { policy })),
    ]);
    const table = (rows, text) => html(
      "table", {},
      html("tr", {}, html("td", {}), names.map((name, n) =>
        html("th", {}, html("a", { href: `#job=${ids[n]}` }, name)))),
      rows.map(({ name, values }) => html("tr", { class: name === "warnings" ? "bad" : null },
        html("th", {}, name), values.map((value) => html("td", {}, text(value))))));
    document.title = "Comparison · Tailrace";
    show("differences", settings.length ? table(settings, settingText) : html("p", {}, "The settings are the same."));
    show("results", table(results, resultText));
    showOverlaid(owners.map(({ job, n, policy }, line) => ({
      name: policy === DEFAULT_POLICY ? names[n] : `${names[n]}: ${policy}`,
      tone: TONES[line % TONES.length], hasReward: job.run.has_reward, ...curves[line],
    })));
  });
}

// One chart for each figure, with a line for each job and policy.
function showOverlaid(lines) {
  const rewarded = lines.filter((line) => line.hasReward);
  const of = (some, value) => some.map(({ name, tone, steps }) => stepSeries(steps, name, tone, value));
  const sets = new Set(rewarded.flatMap((line) => line.evals.map((each) => each.name)));
  const charts = [
    ["Reward", of(rewarded, (s) => s.reward_mean)],
    ...[...sets].map((set) => [`Evaluation: ${set}`,
      rewarded.map(({ name, tone, evals }) => ({ ...evalSeries(evals, set, tone), name }))]),
    ["Teacher KL", of(lines, (s) => s.teacher_kl)],
    ["Answer length", of(lines, (s) => s.length_trained)],
    ["Entropy", of(lines, (s) => s.entropy)],
    ["Gradient norm", of(lines, (s) => s.grad_norm)],
    ["Token age", of(lines, (s) => s.staleness_mean)],
    ["Trained tokens a second", of(lines, (s) => s.trained_tokens / s.step_s)],
  ];
  show("lines", lines.map((line) => key(line.tone, line.name)));
  showCharts("overlaid", charts.filter(([, series]) => series.some((each) => each.points.length)), false);
}
