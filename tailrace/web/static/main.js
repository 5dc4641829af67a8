// Polls the server, and keeps track of the job, the policy and the page that the user has chosen.

const REFRESH_MS = 1000, OUTPUT_CHARACTERS = 200000, JOBS_PER_PAGE = 50, MAX_COMPARED = 8;
const state = {
  info: null, job: null, policy: null, offset: 0, timer: null, page: 1, pages: 1, picked: new Set(),
  watching: false, over: false, // Of `tailrace train`: whether we await its end, and whether that has come.
};

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  if (given.has("token")) {
    localStorage.setItem("token", given.get("token"));
    given.delete("token");
    history.replaceState(null, "", `${location.pathname}#${given}`);
  }
  const compared = (given.get("compare") ?? "").split(",").map(Number).filter(Boolean);
  return { wanted: Number(given.get("job")) || null, policy: given.get("policy"), compared };
}

function choose(job, policy) {
  if (job.id !== state.job?.id || policy !== state.policy) resetSamples();
  if (job.id !== state.job?.id) [state.offset, $("output").textContent, $("refused").textContent] = [0, "", ""];
  Object.assign(state, { job, policy });
}

async function update() {
  const { wanted, policy, compared } = readAddress();
  const info = (state.info ??= await ask("info"));
  if (!info.daemon && !info.read_only && !state.watching) awaitEnd();
  const text = $("search").value.trim(), offset = (state.page - 1) * JOBS_PER_PAGE;
  const { jobs, total } = await ask("search", { text, offset, limit: JOBS_PER_PAGE });
  state.pages = Math.max(1, Math.ceil(total / JOBS_PER_PAGE));
  state.page = Math.min(state.page, state.pages);
  const id = compared.length ? null : wanted ?? state.job?.id ?? jobs[0]?.id;
  const job = id && (jobs.find((each) => each.id === id) ?? await ask(`jobs/${id}`).catch(unlessOffline));
  show("server", info.version + (info.daemon ? ` on ${info.cpus} CPUs and ${info.gpus} GPUs` : ""));
  show("empty", id ? `There is no job ${id}.` : "No jobs yet; `tailrace submit RECIPE` adds one.");
  const visible = {
    login: false, app: true, list: text || total > (info.daemon ? 0 : 1), log: info.daemon,
    empty: !job && !compared.length, job, run: job?.run, comparison: compared.length,
  };
  for (const [part, shown] of Object.entries(visible)) $(part).hidden = !shown;
  showJobs(jobs, job?.id, state.picked);
  showPager("job", state.page, JOBS_PER_PAGE, total);
  if (compared.length) return updateComparison(compared);
  if (!job) return;
  choose(job, job.policies.includes(policy) ? policy : DEFAULT_POLICY);
  showHeading(job, info, state.policy);
  await Promise.all([
    updateSettings(job), job.run && updateRun(job, state.policy),
    info.daemon && $("log").open && updateOutput(job),
  ]);
}

function unlessOffline(error) {
  if (error instanceof Problem) return null;
  throw error;
}

async function updateRun(job, policy) {
  const seconds = Number($("window").value), path = `jobs/${job.id}`;
  const [run, curves, spans] = await Promise.all([
    policy === DEFAULT_POLICY ? job.run : ask(`${path}/overview`, { policy }),
    ask(`${path}/curves`, { policy }),
    ask(`${path}/timeline`, { seconds, policy }),
  ]);
  if (policy !== DEFAULT_POLICY && ["running", "done"].includes(job.state)) show("summary", run.summary);
  showTiles(run);
  showAges(run);
  showStages(run);
  showCurves(curves, run.has_reward);
  showTimeline(spans, seconds);
  await updateSamples(job, policy, run, curves);
}

async function updateOutput({ id }) {
  const log = await ask(`jobs/${id}/logs`, { offset: state.offset }), output = $("output");
  state.offset = log.offset;
  if (!log.text) return;
  const atEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 4;
  output.textContent = (output.textContent + log.text).slice(-OUTPUT_CHARACTERS);
  if (atEnd) output.scrollTop = output.scrollHeight;
}

// `tailrace train` answers this when its run ends, and exits as soon as we hang up.
// Unlike a timer, it also works in a tab in the background.
async function awaitEnd() {
  state.watching = true;
  const connection = new AbortController();
  try {
    const reply = await send("jobs/1/end", { signal: connection.signal });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let line = "";
    for (let part; !line.endsWith("\n") && !(part = await reader.read()).done;) line += part.value;
    const job = JSON.parse(line);
    [state.over, requests.round] = [true, requests.round + 1];
    showHeading(job, state.info, state.policy);
    await update().catch(() => null);
    showFarewell(job);
  } catch {
    state.watching = false; // The next refresh tries again, or says that the server is gone.
  } finally {
    connection.abort();
  }
}

async function refresh() {
  clearTimeout(state.timer);
  if (state.over) return;
  const round = ++requests.round;
  let trouble = null;
  if (!document.hidden || !state.info) await update().catch((error) => (trouble = error));
  if (round !== requests.round) return;
  if (trouble instanceof Refused) {
    [$("app").hidden, $("login").hidden, state.info] = [true, false, null];
    show("refusal", localStorage.getItem("token") && "The server refuses this token.");
    return $("token").focus();
  }
  const hint = state.job && state.info?.daemon === false ? ` To see the run again: ${viewCommand(state.job)}` : "";
  show("offline", trouble instanceof Problem ? trouble.message
    : trouble && `The server does not answer (${trouble.message}); this is what it last said.${hint}`);
  state.timer = setTimeout(refresh, REFRESH_MS);
}

async function act(button, action) {
  const { id, state: before } = state.job;
  if (before === "cancelling" && !confirm("End it at once? The steps since its last checkpoint are lost.")) return;
  button.disabled = true;
  const refusal = await send(`jobs/${id}/${action}`, { method: "POST", body: "{}" }).then(
    () => null, (error) => `Could not ${action} it: ${error.message || "the token is refused"}.`);
  show("refused", refusal);
  await refresh();
  button.disabled = state.over;
}

function turnJobs(page) {
  state.page = Math.max(1, Math.min(page, state.pages));
  $("jobs").scrollTop = 0;
  refresh();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  localStorage.setItem("token", $("token").value.trim());
  refresh();
};
$("jobs").onchange = ({ target }) => {
  state.picked[target.checked ? "add" : "delete"](Number(target.value));
  showPicked(state.picked);
};
$("compare").onclick = () => (location.hash = `compare=${[...state.picked].sort((a, b) => a - b)}`);
$("unpick").onclick = () => {
  state.picked.clear();
  for (const box of $("jobs").querySelectorAll("input")) box.checked = false;
  showPicked(state.picked);
};
$("warnings").onclick = async ({ target }) => {
  const warning = state.job.warnings[target.dataset.warning];
  if (!warning) return;
  history.replaceState(null, "", jobLink(state.job.id, warning.policy));
  await refresh();
  openSamples(warning.step, warning.set, warning.only);
};
$("curves").onclick = ({ target }) => Number(target.dataset.step) && openSamples(target.dataset.step, null);
$("cancel").onclick = () => act($("cancel"), "cancel");
$("resume").onclick = () => act($("resume"), "resume");
$("search").oninput = () => turnJobs(1);
onPager("job", turnJobs);
$("window").onchange = $("defaults").onchange = $("log").ontoggle = refresh;
window.onhashchange = document.onvisibilitychange = refresh;
refresh();
