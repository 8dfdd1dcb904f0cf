"use strict";
// Recorded text reaches the page only through `el`, as text nodes.
const ROW = 26, MAX_TEXT = 200000;
const ROUTINE = new Set(document.body.dataset.bookkeeping.split(" "));
const $ = (id) => document.getElementById(id);
const embedded = JSON.parse($("data").textContent);
const address = new URLSearchParams(location.hash.slice(1));
if (address.has("token")) sessionStorage.setItem("token", address.get("token"));
let panes = [], chosen = null;

function el(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}
const button = (label, onclick, className = "") => Object.assign(el("button", className, label), { onclick });
const status = (name) => el("span", `status ${name === "ok" || name === "running" || name === "cancelled" ? name : ""}`, name);
const kindClass = (kind) => (/^(agent|model|cell|tool|approval|question|review)$/.test(kind) ? kind : "");
const duration = (s) => (s < 0.01 ? `${(s * 1e3).toFixed(1)} ms` : s < 1 ? `${Math.round(s * 1e3)} ms` : s < 120 ? `${s.toFixed(1)} s` : `${(s / 60).toFixed(1)} min`);
const isBad = (call) => call.status !== "ok" && call.status !== "running";

async function ask(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token")}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, body ? { method: "POST", headers, body: JSON.stringify(body) } : { headers })
    .catch(() => Promise.reject(new Error("The server can't be reached.")));
  if (!response.ok) throw new Error((await response.json()).detail);
  return response.json();
}
const served = {
  runs: () => ask("runs"),
  timeline: (run, after) => ask(`runs/${run}/timeline?after=${after}`),
  call: (run, id) => ask(`runs/${run}/calls/${encodeURIComponent(id)}`),
  search: (run, text) => ask(`runs/${run}/search?text=${encodeURIComponent(text)}`),
};
const offline = {
  runs: async () => [embedded.timeline.run],
  timeline: async () => embedded.timeline,
  call: async (run, id) => embedded.calls[id],
  search: async (run, text) => Object.keys(embedded.calls).filter((id) => JSON.stringify(embedded.calls[id]).toLowerCase().includes(text.toLowerCase())),
};
for (const call of Object.values(embedded?.calls ?? {})) {
  for (const [field, [base, length]] of Object.entries(call.shared ?? {})) {
    call.request[field] = embedded.calls[base].request[field].slice(0, length).concat(call.request[field]);
  }
}
const api = embedded ? offline : served;
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  Object.assign($("notice"), { hidden: false, textContent: event.reason.message });
});

class Pane {
  constructor(id) {
    Object.assign(this, { id, seq: 0, calls: new Map(), roots: [], rows: [], first: Infinity, last: 0, tokens: 0, found: null });
    this.heading = el("div", "heading");
    this.ticks = el("div", "ticks dim");
    this.sheet = el("div", "");
    this.scroll = Object.assign(el("div", "scroll", this.sheet), { tabIndex: 0, onscroll: () => this.draw(), onkeydown: (event) => this.step(event) });
    this.node = el("section", "pane", this.heading, el("div", "axis", el("span", ""), this.ticks), this.scroll);
  }

  async load() {
    const { run, seq, events } = await api.timeline(this.id, this.seq);
    const changed = this.seq && events.some(([, , id]) => chosen?.pane === this && id === chosen.call.call_id);
    Object.assign(this, { run, seq, id: run.id });
    for (const [time, type, id, data] of events) this.note(time, type, id, data);
    if (run.status === "running" && !embedded) this.last = Date.now() / 1000;
    const facts = `${run.id} · ${new Date(run.started * 1000).toLocaleString()} · ${this.calls.size.toLocaleString()} calls`;
    const more = (this.tokens ? ` · ${this.tokens.toLocaleString()} tokens` : "") + (run.origin ? ` · fork of ${run.origin}` : "");
    const cancel = run.status === "running" && !embedded && button("Cancel", () => ask(`runs/${run.id}/cancel`, {}));
    this.heading.replaceChildren(el("div", "", el("div", "title", run.title || "An empty run"), el("div", "dim", status(run.status), ` · ${facts}${more}`)), cancel || "");
    this.arrange();
    const waiting = this.rows.find((call) => call.kind === "approval" && call.status === "running");
    if (waiting && chosen?.call.status !== "running") choose(this, waiting);
    else if (changed) choose(this, chosen.call);
  }

  note(time, type, id, data) {
    let call = this.calls.get(id);
    if (type === "call.started" && !call) {
      const parent = this.calls.get(data.parent_id);
      call = { ...data, parent, depth: parent ? parent.depth + 1 : 0, start: time, children: [] };
      (parent ? parent.children : this.roots).push(call);
      this.calls.set(id, call);
    }
    if (!call) return;
    if (type === "call.started") Object.assign(call, { status: "running", end: null });
    else if (type === "cell.failed") call.failure = data.status;
    else Object.assign(call, { status: (data.status === "ok" && call.failure) || data.status, end: time, tokens: data.charges?.tokens });
    if (type === "call.finished") this.tokens += call.tokens ?? 0;
    this.first = Math.min(this.first, time);
    this.last = Math.max(this.last, time);
  }

  arrange() {
    const failures = $("failures").checked, routine = $("routine").checked, wanted = new Set();
    for (const call of this.calls.values()) {
      if ((failures && !isBad(call)) || (this.found && !this.found.has(call.call_id)) || (!routine && ROUTINE.has(call.kind))) continue;
      for (let each = call; each && !wanted.has(each); each = each.parent) wanted.add(each);
    }
    this.rows = [];
    const visit = (calls) => calls.forEach((call) => wanted.has(call) && this.rows.push(call) && !call.folded && visit(call.children));
    visit(this.roots);
    this.span = Math.max(this.last - this.first, 1e-6);
    this.ticks.replaceChildren(...[0, 0.5, 1].map((part) => el("span", "", part ? duration(this.span * part) : "0")));
    this.sheet.style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  draw() {  // Only the rows in view exist.
    const top = Math.max(Math.floor(this.scroll.scrollTop / ROW) - 5, 0);
    const shown = this.rows.slice(top, top + Math.ceil(innerHeight / ROW) + 10);
    this.sheet.replaceChildren(...shown.map((call, index) => this.row(call, top + index)));
  }

  row(call, index) {
    const took = (call.end ?? this.last) - call.start, bar = el("div", "bar");
    bar.style.left = `${((call.start - this.first) / this.span) * 100}%`;
    bar.style.width = `${(took / this.span) * 100}%`;
    const fold = el("span", "fold", call.children.length ? (call.folded ? "▸" : "▾") : "");
    fold.onclick = () => { call.folded = !call.folded; this.arrange(); };
    const note = call.summary || (call.tokens ? `${call.tokens.toLocaleString()} tokens` : "");
    const label = el("div", "label", fold, el("span", "kind", call.kind), el("b", "", call.name), call.status !== "ok" && status(call.status), el("span", "dim", note));
    label.style.paddingLeft = `${call.depth * 14}px`;
    const other = panes.find((pane) => pane !== this)?.calls.get(call.call_id);
    const marks = [kindClass(call.kind), isBad(call) && "bad", call.end === null && "open", chosen?.call === call && "chosen", other && other.end === call.end && "shared"];
    const row = el("div", `row ${marks.filter(Boolean).join(" ")}`, label, el("div", "track", bar), el("div", "took dim", duration(took)));
    row.style.top = `${index * ROW}px`;
    row.onclick = () => choose(this, call);
    return row;
  }

  step(event) {
    const by = { ArrowDown: 1, ArrowUp: -1 }[event.key], index = this.rows.indexOf(chosen?.call) + by;
    if (!by || !this.rows[index]) return;
    event.preventDefault();
    this.scroll.scrollTop = Math.min(Math.max(this.scroll.scrollTop, (index + 1) * ROW - this.scroll.clientHeight), index * ROW);
    choose(this, this.rows[index]);
  }
}

function asText(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return text.length > MAX_TEXT ? `${text.slice(0, MAX_TEXT)}\n[cut: "cellbus show RUN CALL" has all of it]` : text;
}
const section = (title, value, className = "") => (value === null || value === undefined || value === "" ? [] : [el("h3", "", title), el("pre", className, asText(value))]);

function transcript({ request, reply }) {
  const messages = [...(request.system ? [{ role: "system", text: request.system }] : []), ...(request.messages ?? [])];
  if (request.prompt) messages.push({ role: "user", text: request.prompt });
  if (reply) messages.push({ role: "assistant", ...reply });
  return [el("h3", "", "Transcript"), ...messages.map(({ role, text, tool_uses }) => {
    const uses = (tool_uses ?? []).map((use) => `→ ${use.name} ${JSON.stringify(use.arguments ?? {})}`);
    return el("div", `message ${{ assistant: "model", tool: "tool", user: "agent" }[role] ?? ""}`, el("b", "", role), asText([text, ...uses].filter(Boolean).join("\n")));
  })];
}

const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];
const picture = (src, alt) => Object.assign(el("img", ""), { src, alt });

// A cell's HTML gets a frame that can run and fetch nothing, and its SVG is only ever an image.
function display({ data }) {
  const type = PICTURES.find((each) => data[each]?.$bytes), alt = data["text/plain"] ?? "";
  if (type) return picture(`data:${type};base64,${data[type].$bytes}`, alt);
  if (data["image/svg+xml"]) return picture(`data:image/svg+xml,${encodeURIComponent(data["image/svg+xml"])}`, alt);
  if (!data["text/html"]) return el("pre", "", asText(data["text/markdown"] ?? data["text/latex"] ?? data["application/json"] ?? alt));
  const frame = el("iframe", "");
  frame.setAttribute("sandbox", "");
  return Object.assign(frame, { title: "A cell's HTML", srcdoc: data["text/html"] });
}

async function body(pane, call, full) {
  const result = full.reply ?? full.partial;
  if (full.request_type === "run.cell") {
    const pictures = full.events.filter(({ type, data }) => type === "cell.drew" && /^image\/\w+$/.test(data.media_type));
    const displays = result?.displays ?? full.events.filter(({ type }) => type === "cell.displayed").map(({ data }) => data.display);
    return [
      ...section("Code", full.request.code), ...section("Output", (result?.stdout ?? "") + (result?.stderr ?? "")),
      ...section("Error", result?.error, "error"), ...section("Value", result?.answer ?? result?.value),
      ...section("Changed variables", result?.variables_changed?.join(", ")), ...section("Lost", result?.lost?.join("\n")),
      ...section("Unprotected", result?.unprotected),
      ...(displays.length ? [el("h3", "", "Displays"), ...displays.map(display)] : []),
      ...pictures.flatMap(({ data }) => [el("h3", "", data.path), picture(`data:${data.media_type};base64,${data.data.$bytes}`, data.path)]),
    ];
  }
  if (full.request_type === "query.model") return transcript(full);
  const last = call.kind === "agent" && call.children.findLast((child) => child.kind === "model");
  if (last) return [...section("Answer", result?.text), ...section("Blocked by", result?.blocked_by, "error"), ...transcript(await api.call(pane.id, last.call_id))];
  return [...section("Request", full.request.source ?? full.request), ...section("Result", result)];
}

async function choose(pane, call) {
  const mine = (chosen = { pane, call });
  panes.forEach((each) => each.draw());
  const full = await api.call(pane.id, call.call_id), parts = await body(pane, call, full);
  if (chosen !== mine) return;
  const answer = (label, decision) => button(label, () => ask(`runs/${pane.id}/approvals/${encodeURIComponent(call.call_id)}`, { decision }));
  const asks = call.kind === "approval" && call.status === "running" && !embedded;
  const events = full.events.filter(({ type }) => !/^cell\./.test(type));
  $("detail").replaceChildren(
    el("h2", kindClass(call.kind), el("span", "kind", call.kind), call.name),
    el("div", "dim", status(call.status), ` · ${duration((call.end ?? pane.last) - call.start)} · ${call.call_id}`),
    ...(asks ? [answer("Allow once", "once"), answer("Always", "always"), answer("Refuse", "no")] : []),
    ...section("Error", full.error, "error"), ...parts, ...events.flatMap(({ type, data }) => section(type, data)),
  );
}

async function show(...ids) {
  const mine = (panes = ids.map((id) => new Pane(id)));
  chosen = null;
  $("notice").hidden = true;
  $("panes").replaceChildren(...panes.map((pane) => pane.node));
  $("detail").replaceChildren(el("p", "dim", "Choose a call to see its request and its result."));
  await Promise.all(panes.map((pane) => pane.load()));
  if (panes !== mine) return;
  const { id, origin } = panes.at(-1).run;
  history.replaceState(null, "", `#run=${id}`);
  Object.assign($("compare"), { hidden: !origin || Boolean(embedded), onclick: () => (ids.length > 1 ? show(id) : show(origin, id)) });
  await Promise.all([find(), listRuns()]);
}

async function listRuns() {
  const runs = await api.runs();
  $("runs").replaceChildren(...runs.map((run) => {
    const when = new Date(run.started * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
    const lines = el("span", "", el("div", "", run.title || run.id), el("div", "dim", status(run.status), `${run.origin ? " · fork" : ""} · ${when}`));
    return button(lines, () => show(run.id), `run ${panes.some((pane) => pane.id === run.id) ? "chosen" : ""}`);
  }));
  if (!runs.length) $("runs").append(el("p", "run dim", "No runs yet."));
  return runs;
}

async function find() {
  const text = $("search").value.trim();
  for (const pane of panes) {
    const found = text ? new Set(await api.search(pane.id, text)) : null;
    if (text !== $("search").value.trim()) return;
    pane.found = found;
    pane.arrange();
  }
}

async function follow() {
  try {
    const runs = await listRuns();
    if (!panes.length && runs.length) await show(address.get("run") ?? runs[0].id);
    const isLive = (pane) => pane.run && (pane.run.status === "running" || runs.some((run) => run.id === pane.id && run.ended !== pane.run.ended));
    if (!embedded) await Promise.all(panes.filter(isLive).map((pane) => pane.load()));
  } finally {
    if (!embedded) setTimeout(follow, 700);
  }
}

let typing;
$("search").oninput = () => { clearTimeout(typing); typing = setTimeout(find, 150); };
$("failures").onchange = $("routine").onchange = onresize = () => panes.forEach((pane) => pane.run && pane.arrange());
follow();
