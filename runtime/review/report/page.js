"use strict";
const ROW_HEIGHT = 28;
const byId = (id) => document.getElementById(id);
const summaries = [...document.querySelectorAll("script.summary")].map((block) => JSON.parse(block.textContent));
const stepBlocks = document.querySelectorAll("script.steps");
let opened = null;

// Recorded text reaches the page only through `el`, as text nodes, with what could hide or reorder it spelt out.
function visible(value) {
  const text = value?.hex ? value.hex.replace(/../g, "\\x$&") : String(value);
  const spell = (sign) => `\\u{${sign.codePointAt(0).toString(16)}}`;
  return text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, spell);
}

function el(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) node.append(child instanceof Node ? child : visible(child));
  }
  return node;
}

const link = (target, classes, ...children) => Object.assign(el("a", classes, children), { href: `#${target}` });
const section = (heading, content) => (content?.length === 0 || !content ? [] : [el("h2", "", heading), content]);
const words = (name) => name.replaceAll("_", " ");
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : ms < 120000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60000)} min`);
const size = (bytes) => (bytes < 1024 ? `${bytes} B` : bytes < 2 ** 20 ? `${(bytes / 1024).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`);
const moment = (time) => `${String(time).slice(0, 19).replace("T", " ")} UTC`;
const command = (argv) => argv.map(visible).map((word) => (/^[\w./:=@%+,-]+$/.test(word) ? word : `'${word}'`)).join(" ");
const tone = (result) => ({ passed: "good", allow: "good", failed: "bad", deny: "bad" })[result] ?? "warn";
const more = (shown, total) => total > shown.length && el("div", "dim", `and ${total - shown.length} more; pinfold show has them all`);

function verdict(audit) {
  if (!audit.ok) return el("span", "bad", `✗ Record ${audit.first_bad.record}: ${audit.first_bad.reason}`);
  return el("span", "good", `✓ Whole, ${audit.closure}, signed by ${audit.signers.at(-1).key.slice(0, 16)}…`);
}

function table(headings, rows) {
  const row = (tag) => (cells) => el("tr", "", cells.map((cell) => el(tag, "", cell)));
  return el("table", "", headings && row("th")(headings), rows.map(row("td")));
}

function overview() {
  const rows = summaries.map(({ audit, judgement, goal, changed, meters }, index) => [
    link(index, "", audit.session),
    judgement ? el("span", tone(judgement.result), judgement.result) : "",
    goal ?? "",
    audit.steps,
    changed ?? "",
    duration(meters.wall_ms),
    [...new Set(audit.findings.map((finding) => words(finding.kind)))].join(", "),
    el("span", audit.ok ? "good" : "bad", audit.ok ? audit.closure : "not whole"),
  ]);
  byId("title").textContent = count(summaries.length, "session");
  byId("verdict").replaceChildren();
  const headings = ["Session", "Result", "Goal", "Steps", "Changes", "Time", "Findings", "Record"];
  byId("main").replaceChildren(el("div", "card overview", table(headings, rows)));
}

function findingsCard({ audit }, index) {
  const rows = audit.findings.map((finding) => [
    el("span", ["host", "approval", "secret"].includes(finding.kind) ? "warn" : "bad", words(finding.kind)),
    [el("span", "line", finding.subject), finding.count > 1 && ` ×${finding.count}`, el("span", "dim", ` ${finding.detail}`)],
    finding.steps.slice(0, 5).map((step) => [link(`${index}/${step}`, "", step), " "]),
  ]);
  return el("div", "card findings", section("Findings", rows.length ? table(null, rows) : el("span", "dim", "None.")));
}

function checksCard({ judgement }) {
  const check = (one) => el("details", "",
    el("summary", "", el("span", tone(one.result), one.result), ` ${one.name}`, one.value !== null && ` = ${one.value}`),
    one.output && el("pre", "", one.output),
    one.artifacts.map((artifact) => el("div", "line dim", artifact.path, ` (${artifact.hash.slice(0, 16)})`)));
  return judgement && el("div", "card checks", section(`Checks: ${judgement.result}`, [
    judgement.checks.map(check),
    judgement.reasons.map((reason) => el("div", "dim", reason)),
    judgement.findings.map((finding) => el("div", "warn", `${finding.kind}: `, finding.path)),
  ]));
}

function accounts(budget, prefix = "") {
  return Object.entries(budget).flatMap(([name, most]) => (typeof most === "object" ? accounts(most, `${name}.`) : [[prefix + name, most]]));
}

// Each line is the share of one budget that was spent, on a scale that ends at the largest share.
function budgetCard(summary, steps) {
  const stride = Math.ceil(steps.length / 400);
  const sampled = steps.filter((_, at) => at % stride === 0 || at === steps.length - 1);
  const left = sampled.map((step) => new Map(accounts(step.budget_left)));
  const lines = accounts(summary.budget).map(([name, most]) => {
    const spent = left.map((amounts) => Math.max(0, most - (amounts.get(name) ?? most)));
    return { name, most, spent: spent.at(-1) ?? 0, shares: [0, ...spent.map((amount) => amount / (most || 1))] };
  });
  const top = Math.max(1e-9, ...lines.flatMap((line) => line.shares));
  const chart = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  chart.setAttribute("viewBox", "0 0 100 100");
  chart.setAttribute("preserveAspectRatio", "none");
  lines.forEach(({ shares }, at) => {
    const line = chart.appendChild(document.createElementNS(chart.namespaceURI, "polyline"));
    line.setAttribute("class", `c${at % 5}`);
    line.setAttribute("points", shares.map((share, x) => `${(100 * x) / (shares.length - 1 || 1)},${100 - (100 * share) / top}`).join(" "));
  });
  const legend = lines.map((line, at) => el("span", `c${at % 5}`, `${line.name} ${+line.spent.toFixed(1)} of ${line.most}`));
  return el("div", "card budget", section(`Budget spent by step, 0 to ${+(100 * top).toFixed(2)}%`, [chart, el("div", "legend", legend)]));
}

function diff(text) {
  const kind = (line) => (/^(diff |@@|\+\+\+ |--- )/.test(line) ? "dim" : { "+": "added", "-": "removed" }[line[0]] ?? "");
  return el("pre", "", text.trimEnd().split("\n").filter((line) => !line.startsWith("index ")).map((line) => el("span", kind(line), line || " ")));
}

function processTree(processes) {
  const known = new Set(processes.map((process) => process.id));
  const children = new Map();
  for (const process of processes.toReversed()) {
    const parent = known.has(process.parent) && process.parent < process.id ? process.parent : null;
    children.set(parent, children.get(parent) ?? []).get(parent).push(process);
  }
  const [pending, lines] = [(children.get(null) ?? []).map((process) => [0, process]), []];
  while (pending.length) {
    const [depth, process] = pending.pop();
    const line = el("div", "line process", depth > 0 && el("span", "dim", "└ "), command(process.argv), " ",
      el("span", tone(process.decision), process.decision), el("span", "dim", ` ${process.rule ?? "no rule"} · `, process.exe));
    line.style.marginLeft = `${2 * Math.min(depth, 20)}ch`;
    lines.push(line);
    pending.push(...(children.get(process.id) ?? []).map((child) => [depth + 1, child]));
    children.delete(process.id);
  }
  return lines;
}

function startDetail(summary) {
  const facts = [["Started", `${moment(summary.created)} by ${summary.audit.started_by}`], ["Source", summary.source],
    ["Policy", summary.policy], ["Image", summary.image], ["Goal", summary.goal],
    ["Used", `${duration(summary.meters.wall_ms)}, ${duration(summary.meters.cpu_ms)} of CPU, ${size(summary.meters.stored_bytes)} stored`],
    ...summary.audit.signers.map((signer) => ["Signed by", el("span", "line", `${signer.key} (records ${signer.from} to ${signer.to})`)])];
  return [el("h3", "", "The whole session"), table(null, facts.filter(([, value]) => value)),
    section("What it delivers", summary.diff ? diff(summary.diff) : el("span", "dim", summary.diff === null ? "Not shown, since the record is not whole." : "No changes."))];
}

function stepDetail(step) {
  const connection = (one) => el("div", "line", `${one.target.host}:${one.target.port} `,
    one.denial ? el("span", "bad", "refused") : el("span", "dim", one.error ?? `sent ${size(one.sent)}, received ${size(one.received)}`),
    one.secrets && el("span", "warn", ` with ${one.secrets.join(", ")}`));
  const usage = `${duration(step.duration_ms)}, ${duration(step.usage.cpu_ms)} of CPU, ${size(step.usage.peak_memory)} of memory`;
  const lists = [
    ["Refused", step.denials.map((denial) => el("div", "", el("span", "line bad", denial.subject), el("span", "dim", ` ${denial.reason}`, denial.origin && ` (${denial.origin})`)))],
    ["Approvals", step.approvals.map((one) => el("div", "", `${one.rules.join(", ")}: ${one.approved ? "yes" : "no"}, by ${one.user ?? "nobody"}`))],
    ["Processes", processTree(step.processes), step.totals[0]],
    ["Connections", step.connections.map(connection), step.totals[2]],
    ["Changes", step.changes.map((change) => el("div", "line", `${change.kind[0].toUpperCase()} `, change.path)), step.totals[1]],
  ];
  const [changes] = lists.splice(-1);
  const list = ([heading, lines, total]) => [section(heading, lines), more(lines, total)];
  return [
    el("h3", "", step.title),
    el("div", "dim", `Step ${step.step} · `, el("span", step.exit_code ? "bad" : "good", step.ending), ` · ${usage} · ${moment(step.time)}`),
    step.env.map((variable) => el("div", "line dim", variable)),
    lists.map(list),
    step.texts.map(([heading, text]) => section(heading, heading === "Diff" ? diff(text) : el("pre", "", text))),
    list(changes),
  ];
}

const FILTERS = {
  "All steps": () => true,
  Refused: (step) => step.denials?.length,
  Failed: (step) => step.exit_code,
  "Changed files": (step) => step.changes?.length,
  Network: (step) => step.connections?.length,
};

function searchText(step) {
  const parts = () => [step.title, step.texts, step.processes?.map((one) => command(one.argv)),
    step.changes?.map((one) => visible(one.path)), step.connections?.map((one) => one.target.host), step.denials?.map((one) => one.subject)];
  return (step.searched ??= parts().flat(2).join("\n").toLowerCase());
}

// Only the rows in sight are in the document.
function openSession(index) {
  const [summary, recorded] = [summaries[index], JSON.parse(stepBlocks[index].textContent)];
  const steps = [{ step: 0, title: "The whole session" }, ...recorded];
  const search = Object.assign(el("input"), { type: "search", id: "search", placeholder: "Search" });
  const filter = Object.assign(el("select", "", Object.keys(FILTERS).map((name) => el("option", "", name))), { id: "filter", ariaLabel: "Filter" });
  const [tally, rows, detail] = [el("span", "dim tally"), el("div", "rows"), el("div", "card detail")];
  const list = el("div", "list", rows);
  let [listed, chosen] = [steps, steps[0]];

  function draw() {
    const first = Math.floor(list.scrollTop / ROW_HEIGHT);
    rows.style.height = `${listed.length * ROW_HEIGHT}px`;
    rows.replaceChildren(...listed.slice(first, first + Math.ceil(innerHeight / ROW_HEIGHT)).map((step, offset) => {
      const row = link(`${index}/${step.step}`, step === chosen ? "row chosen" : "row", el("span", "number", step.step), el("span", "what", step.title),
        step.denials?.length > 0 && el("span", "bad", "refused"), step.totals?.[1] > 0 && el("span", "warn", `±${step.totals[1]}`),
        step.ending && el("span", step.exit_code ? "bad" : "dim", step.ending));
      row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
      return row;
    }));
  }

  function narrow() {
    const wanted = search.value.toLowerCase();
    listed = steps.filter((step) => FILTERS[filter.value](step) && (!wanted || searchText(step).includes(wanted)));
    tally.textContent = `${listed.filter((step) => step.step).length} of ${recorded.length}`;
    list.scrollTop = 0;
    draw();
  }

  function choose(number) {
    chosen = steps.find((step) => step.step === number) ?? steps[0];
    detail.replaceChildren(el("div", "", chosen.step ? stepDetail(chosen) : startDetail(summary)));
    detail.scrollTop = 0;
    const top = Math.max(0, listed.indexOf(chosen)) * ROW_HEIGHT;
    list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW_HEIGHT - list.clientHeight));
    draw();
  }

  function move(direction, test = () => true) {
    const isNext = (step) => (step.step - chosen.step) * direction > 0 && test(step);
    const next = direction > 0 ? listed.find(isNext) : listed.findLast(isNext);
    if (next) {
      history.replaceState(null, "", `#${index}/${next.step}`);
      choose(next.step);
    }
  }

  [search.oninput, filter.onchange, list.onscroll] = [narrow, narrow, draw];
  byId("title").textContent = visible(summary.audit.session);
  byId("verdict").replaceChildren(verdict(summary.audit));
  byId("main").replaceChildren(
    el("div", "top", findingsCard(summary, index), checksCard(summary), budgetCard(summary, recorded)),
    el("div", "work", el("div", "card timeline", el("div", "tools", search, filter, tally), list), detail));
  narrow();
  return { index, choose, move, search };
}

function route() {
  const [index, step] = (location.hash.slice(1) || (summaries.length === 1 ? "0" : "none")).split("/").map(Number);
  if (!summaries[index]) {
    opened = null;
    return overview();
  }
  if (opened?.index !== index) opened = openSession(index);
  opened.choose(step ?? 0);
}

const switchTheme = () => document.documentElement.classList.toggle("dark");
const KEYS = {
  j: () => opened?.move(1),
  k: () => opened?.move(-1),
  ArrowDown: () => opened?.move(1),
  ArrowUp: () => opened?.move(-1),
  n: () => opened?.move(1, FILTERS.Refused),
  "/": () => opened?.search.focus(),
  o: () => (location.hash = ""),
  t: switchTheme,
};
addEventListener("keydown", (event) => {
  if (["INPUT", "SELECT"].includes(event.target.tagName)) {
    if (["Escape", "Enter"].includes(event.key)) event.target.blur();
  } else if (KEYS[event.key] && !event.ctrlKey && !event.metaKey && !event.altKey && (opened || !event.key.startsWith("Arrow"))) {
    event.preventDefault();
    KEYS[event.key]();
  }
});
addEventListener("hashchange", route);
byId("theme").onclick = switchTheme;
document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
route();
