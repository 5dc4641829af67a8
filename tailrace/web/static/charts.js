// Line charts and the timeline, as SVG.

const scale = (low, high, from, to) => (value) =>
  +(from + ((value - low) / (high - low || 1)) * (to - from)).toFixed(1);

// Round numbers that cover the range.
function ticks(low, high, count, least = 0) {
  const rough = Math.max((high - low || Math.abs(high) || 1) / count, least);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(2, Math.ceil(high / step) - first + 1);
  return Array.from({ length }, (_, n) => (first + n) * step);
}

// A series is {name, tone, points: [[x, y], ...], dots, failures: [[x, count], ...]}.
function lineChart(series, width, fromZero) {
  const height = 124, left = 46, right = width - 8, top = 8, bottom = height - 20;
  const xs = series.flatMap((each) => [...each.points, ...each.failures ?? []].map(([x]) => x));
  const ys = series.flatMap((each) => each.points.map(([, y]) => y));
  if (!ys.length) {
    const place = { x: width / 2, y: height / 2, "text-anchor": "middle" };
    return svg("svg", { height }, svg("text", place, "nothing yet"));
  }
  const levels = ticks(Math.min(...ys, fromZero ? 0 : Infinity), Math.max(...ys), 3);
  const first = Math.min(...xs), last = Math.max(...xs);
  const x = scale(first, last, left, right), y = scale(levels[0], levels.at(-1), bottom, top);
  const steps = ticks(first, last, 5, 1).filter((step) => step >= first && step <= last);
  return svg(
    "svg", { height, role: "img" },
    levels.flatMap((level) => [
      svg("line", { class: "rule", x1: left, x2: right, y1: y(level), y2: y(level) }),
      svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, number(level)),
    ]),
    steps.map((step) => svg("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, number(step))),
    series.flatMap(({ tone, points, dots }) => [
      svg("polyline", { class: `line ${tone}`, points: points.map(([a, b]) => `${x(a)},${y(b)}`).join(" ") }),
      ...(dots || points.length === 1 ? points : []).map(([a, b]) =>
        svg("circle", { class: `mark ${tone}`, cx: x(a), cy: y(b), r: 3 })),
    ]),
    readings(series, x, top, bottom),
    series.flatMap(({ name, failures = [] }) => failures.map(([step, count]) =>
      svg("text", { class: "failure", x: x(step), y: bottom - 2, "text-anchor": "middle" }, "✕",
        svg("title", {}, `${name}, version ${step}: ${count} samples failed`)))),
  );
}

// An invisible column for each step, whose tooltip gives its values.
function readings(series, x, top, bottom) {
  const lines = new Map();
  for (const { name, points } of series) {
    for (const [step, value] of points) {
      lines.set(step, `${lines.get(step) ?? `step ${step}`}\n${name}: ${number(value)}`);
    }
  }
  const places = [...lines.keys()].map(x);
  const width = Math.min(24, Math.max(2, (Math.max(...places) - Math.min(...places)) / lines.size));
  return [...lines].map(([step, text]) =>
    svg("rect", { class: "hover", "data-step": step, x: x(step) - width / 2, width, y: top, height: bottom - top },
      svg("title", {}, text)));
}

// A track is {name, note, spans: [{start, end, tone, activity}, ...]}.
function timelineChart(tracks, start, end, width) {
  const row = 22, left = 84, right = width - 76, height = tracks.length * row + 18;
  const x = scale(start, end, left, right);
  const block = (span, y) => {
    const from = x(Math.max(span.start, start));
    const box = { x: from, width: Math.max(0.6, x(span.end) - from), y, height: row - 6 };
    const text = `${span.activity}, ${number(span.end - span.start)} s`;
    return svg("rect", { class: `mark ${span.tone}`, ...box }, svg("title", {}, text));
  };
  return svg(
    "svg", { height, role: "img" },
    tracks.flatMap(({ name, note, spans }, n) => [
      svg("text", { class: "name", x: 0, y: n * row + 14 }, name),
      svg("rect", { class: "track", x: left, width: right - left, y: n * row + 2, height: row - 6 }),
      ...spans.map((span) => block(span, n * row + 2)),
      svg("text", { x: width, y: n * row + 14, "text-anchor": "end" }, note),
    ]),
    ticks(0, end - start, Math.max(2, width / 140), 1).filter((ago) => ago <= end - start).map((ago) =>
      svg("text", { x: x(end - ago), y: height - 2, "text-anchor": "middle" },
        ago ? `−${number(ago)} s` : new Date(end * 1000).toLocaleTimeString("en-GB"))),
  );
}
