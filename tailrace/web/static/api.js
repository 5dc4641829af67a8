// Asks the server. The token goes in a header, which a page of another site cannot make us send.

const TIMEOUT_MS = 20000;
// `round` counts the refreshes, so that a slow answer never overwrites a newer one.
const requests = { round: 0, drawn: new Map() };

class Refused extends Error {}
class Problem extends Error {} // The server has answered, with an error.

async function send(path, options = {}) {
  const token = localStorage.getItem("token") ?? "";
  if (!/^[ -~]+$/.test(token)) throw new Refused();
  const reply = await fetch(path, {
    signal: AbortSignal.timeout(TIMEOUT_MS),
    ...options,
    headers: { authorization: `Bearer ${token}`, "content-type": "application/json" },
  });
  if (reply.status === 401) throw new Refused();
  if (!reply.ok) throw new Problem((await reply.json()).detail);
  return reply;
}

async function ask(path, query = {}, read = (reply) => reply.json()) {
  const round = requests.round;
  const given = Object.entries(query).flatMap(([name, value]) =>
    [value].flat().filter((each) => each !== null).map((each) => [name, each]));
  const value = await read(await send(given.length ? `${path}?${new URLSearchParams(given)}` : path));
  if (round !== requests.round) throw new Error("a later refresh has begun");
  return value;
}

// Calls `draw` only if `facts` have changed, for parts that are large or that the user unfolds.
async function whenChanged(part, facts, draw) {
  const stamp = JSON.stringify(facts);
  if (requests.drawn.get(part) === stamp) return;
  requests.drawn.delete(part);
  await draw();
  requests.drawn.set(part, stamp);
}

// An <img> cannot send the token, so it is given the picture itself.
async function asDataUrl(reply) {
  const reader = new FileReader();
  reader.readAsDataURL(await reply.blob());
  await new Promise((resolve) => (reader.onloadend = resolve));
  return reader.result;
}
