// The samples of a step or of an evaluation, a page at a time.

const SAMPLES_PER_PAGE = 20;
// `steps` are the evaluated versions of the chosen set; for training, any step up to `last` will do.
const browsing = { page: 1, pages: 1, steps: null, last: 1, images: new Map() };
const FATES = {
  leased: ["queued", "its step has not ended"],
  spare: ["cancelled", "not trained: spare"],
  baseline: ["cancelled", "the greedy baseline"],
  reward_failed: ["failed", "the reward failed"],
};

function resetSamples() {
  Object.assign(browsing, { page: 1, images: new Map() });
  $("follow").checked = true;
  [$("source").value, $("only").value, $("order").value] = ["", "all", "written"];
}

// Shows the samples of a step, or of the evaluation `set` at that version.
function openSamples(step, set, only = "all") {
  if ($("step").disabled) return; // The server has gone.
  [$("follow").checked, browsing.page] = [false, 1];
  [$("source").value, $("step").value, $("only").value] = [set ?? "", step, only];
  $("lower").scrollIntoView();
  refresh();
}

// The latest step is the last that was committed, unless the job has failed in the next.
function chosenStep(job, run, { evals, uncommitted_step: open }) {
  const sets = [...new Set(evals.map((each) => each.name))], wanted = $("source").value;
  show("source", html("option", { value: "" }, "training"),
    sets.map((name) => html("option", { value: name }, name)));
  const set = ($("source").value = sets.includes(wanted) ? wanted : "");
  const versions = set ? evals.filter((each) => each.name === set).map((each) => each.version) : null;
  Object.assign(browsing, { steps: versions, last: versions?.at(-1) ?? Math.max(1, run.version, open) });
  const latest = set || job.state === "failed" ? browsing.last : Math.max(1, run.version);
  if ($("follow").checked) $("step").value = latest;
  [$("step").min, $("step").max, $("source").hidden] = [set ? 0 : 1, browsing.last, !sets.length];
  return [Math.max(set ? 0 : 1, Math.floor($("step").value) || 0), set || null];
}

async function updateSamples(job, policy, run, curves) {
  const [step, evaluation] = chosenStep(job, run, curves);
  const query = {
    policy, evaluation, only: $("only").value, order: $("order").value,
    offset: (browsing.page - 1) * SAMPLES_PER_PAGE, limit: SAMPLES_PER_PAGE,
  };
  const isOpen = !evaluation && step > run.version;
  const facts = [job.id, step, query, job.state, run.started_at, job.run.restarts, isOpen];
  await whenChanged("samples", [facts, isOpen && run.updated_at], async () => {
    const found = await ask(`jobs/${job.id}/samples/${step}`, query);
    browsing.pages = Math.max(1, Math.ceil(found.total / SAMPLES_PER_PAGE));
    if (browsing.page > browsing.pages) return turnSamples(1);
    await loadImages(job.id, found.samples);
    showPager("sample", browsing.page, SAMPLES_PER_PAGE, found.total);
    show("unfinished", isOpen && found.total > 0 && (job.state === "failed"
      ? `The run failed before step ${step} was complete. These are the samples that the step had.`
      : `Step ${step} is not complete. These are its samples so far.`));
    await whenChanged("cards", [facts, found.total], () =>
      showSamples(found.samples, evaluation ? step + 1 : step, run.has_reward));
  });
}

// Only the images on show are kept, and each is fetched once.
async function loadImages(id, samples) {
  const round = requests.round, names = new Set(samples.flatMap((sample) => sample.images));
  const load = (name) => ask(`jobs/${id}/images/${encodeURIComponent(name)}`, {}, asDataUrl).catch(() => null);
  const images = await Promise.all([...names].map(async (name) => [name, browsing.images.get(name) ?? await load(name)]));
  if (round !== requests.round) throw new Error("a later refresh has begun");
  browsing.images = new Map(images);
}

// A version has the colour of its age at this step, as in the chart of ages.
function showSamples(samples, step, hasReward) {
  const tone = (version) => version === null ? "grey" : AGE_TONES[Math.max(0, step - 1 - version) % AGE_TONES.length];
  const name = (version) => (version === null ? "environment" : `version ${version}`);
  const versions = new Set(samples.flatMap((sample) => sample.passages.map((each) => each.version)));
  show("versions", [...versions].sort((a, b) => a - b).map((version) => key(tone(version), name(version))));
  const none = $("only").value === "all" ? "No samples of this step." : "This step has no such samples.";
  if (!samples.length) return show("samples", html("p", { class: "faint" }, none));
  show("samples", samples.map((sample) => html(
    "article", { class: "sample" },
    sampleHeading(sample, hasReward),
    sample.images.length > 0 && html("div", { class: "images" }, sample.images.map(sampleImage)),
    html("p", { class: "prompt" }, sample.prompt),
    html("p", { class: "answer" }, sample.passages.map(({ text, version, tokens }) =>
      html("span", { class: `passage ${tone(version)}`, title: `${name(version)}, ${tokens} tokens` }, text))),
    sampleFacts(sample),
    sample.failure && html("p", { class: "bad" }, sample.failure),
    sample.traceback && html("pre", { class: "traceback" }, sample.traceback),
    sample.messages.length > 0 && folded("Messages", () => definitions(sample.messages.map(messageRow))))));
}

function sampleHeading(sample, hasReward) {
  const [tone, fate] = FATES[sample.state] ?? ["failed", `dropped: ${sample.state}`];
  const remarks = [
    `row ${sample.row}${sample.source ? ` of ${sample.source}` : ""}`,
    ...Object.entries(sample.extras).map(([extra, value]) => `${extra} ${number(value)}`),
    ...(sample.finished ? [] : [`cut off (${sample.stop_reason})`]),
  ];
  return [
    hasReward && html("b", {}, `reward ${number(sample.reward)} `),
    !["trained", "evaluated"].includes(sample.state) && html("span", { class: `pill ${tone}` }, fate),
    html("span", { class: "faint" }, ` ${remarks.join(", ")}`),
  ];
}

const sampleImage = (file, n) => browsing.images.get(file)
  ? html("img", { src: browsing.images.get(file), alt: `image ${n + 1}`, title: file, tabindex: 0 })
  : html("span", { class: "faint", title: file }, `image ${n + 1} is missing`);

function sampleFacts({ answer, notes, info }) {
  const rows = [...(answer === null ? [] : [["right answer", answer]]), ...Object.entries(notes)];
  return [
    rows.length > 0 && definitions(rows),
    Object.keys(info).length > 0 && folded("Info", () => html("pre", {}, JSON.stringify(info, null, 2))),
  ].filter(Boolean);
}

function messageRow({ role, content, ...rest }) {
  const text = typeof content === "string" ? content : JSON.stringify(content ?? "");
  return [String(role), Object.keys(rest).length ? `${text}\n${JSON.stringify(rest)}` : text];
}

function moveStep(change) {
  const { steps, last } = browsing, now = Number($("step").value);
  const earlier = steps?.findLast((each) => each <= now + change) ?? steps?.[0];
  const step = steps && change > 0 ? steps.find((each) => each > now) ?? last : earlier ?? now + change;
  [$("follow").checked, browsing.page] = [false, 1];
  $("step").value = Math.max(Number($("step").min), Math.min(step, last));
  refresh();
}

function turnSamples(page) {
  browsing.page = Math.max(1, Math.min(page, browsing.pages));
  if (browsing.page > 1) $("follow").checked = false;
  $("samples").scrollTop = 0;
  refresh();
}

$("earlier").onclick = () => moveStep(-1);
$("later").onclick = () => moveStep(1);
$("step").onchange = () => moveStep(0);
$("step").onfocus = () => ($("follow").checked = false);
$("only").onchange = $("order").onchange = $("follow").onchange = () => turnSamples(1);
$("source").onchange = () => {
  $("follow").checked = true;
  turnSamples(1);
};
onPager("sample", turnSamples);
