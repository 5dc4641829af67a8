// Builds elements and formats numbers. A string only ever becomes a text node, never markup.
"use strict";

const $ = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// What has not changed is left alone, so that a selection or a tooltip survives a refresh.
function show(id, ...children) {
  const target = $(id);
  const fresh = [...filled(document.createElement("div"), {}, children).childNodes];
  const stale = [...target.childNodes];
  if (fresh.length !== stale.length) return target.replaceChildren(...fresh);
  fresh.forEach((node, n) => node.isEqualNode(stale[n]) || stale[n].replaceWith(node));
}

function number(value) {
  if (value === null || value === undefined) return "–";
  const size = Math.abs(value);
  if (size && size < 0.001) return value.toExponential(1);
  if (size >= 100 && size < 1e4) return Math.round(value).toLocaleString("en");
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: 3 });
}

const percent = (share) => `${Math.round(100 * share)}%`;

function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 120) return `${whole} s`;
  if (whole < 7200) return `${Math.round(whole / 60)} min`;
  return `${number(Math.round(whole / 360) / 10)} h`;
}

const key = (tone, text) => html("span", { class: `key ${tone}` }, text);

const definitions = (rows) =>
  html("dl", {}, rows.flatMap(([name, text]) => [html("dt", {}, name), html("dd", {}, text)]));

// What is folded away may be long, so it is built only when it is opened.
function folded(title, build) {
  const node = html("details", {}, html("summary", {}, title));
  node.addEventListener("toggle", () => node.append(build()), { once: true });
  return node;
}

// A pager is the element NAME-pager of the page, with two buttons and the page's number between.
function onPager(name, turn) {
  const input = html("input", { type: "number", min: 1, value: 1, "aria-label": `Page of ${name}s` });
  const [previous, next] = [["Previous", "‹"], ["Next", "›"]].map(([label, sign]) =>
    html("button", { "aria-label": `${label} ${name}s` }, sign));
  const by = (change) => () => turn((input.value = (Math.floor(input.value) || 1) + change));
  [previous.onclick, input.onchange, next.onclick] = [by(-1), by(0), by(1)];
  $(`${name}-pager`).append(html("span", { class: "faint", id: `${name}-count` }), previous, input, next);
}

function showPager(name, page, size, total) {
  const [, previous, input, next] = $(`${name}-pager`).children, last = Math.min(total, page * size);
  const all = total.toLocaleString("en");
  show(`${name}-count`, total > size ? `${(page - 1) * size + 1} to ${last} of ${all}` : `${all} in all`);
  if (document.activeElement !== input || input.dataset.shown !== String(page)) input.value = page;
  [previous.disabled, next.disabled, input.dataset.shown] = [page === 1, last === total, page];
  previous.hidden = input.hidden = next.hidden = total <= size;
}
