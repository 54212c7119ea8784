// One entry: its line in the timeline, and all that happened in it.

const GROUP = 40; // rows
const MOST_DETAILS = 3; // in a row; more, such as a loop's tool calls, are gathered into one

function marksOf({ kind, failed, cause }) {
  const marks = {
    turn: kind === "turn",
    error: failed,
    break: ["fold", "break", "handoff", "undo"].includes(kind),
    miss: kind === "step" && cause,
  };
  return new Set(Object.keys(marks).filter((name) => marks[name]));
}

function headline({ kind, parts }) {
  const order = kind === "step" || kind === "cell" ? ["code", "prose", "note"] : ["user", "prose", "note"];
  const part = order.map((wanted) => parts.find((p) => p.kind === wanted)).find(Boolean);
  const lines = (part?.text ?? "").slice(0, 2000).split("\n").filter((line) => line.trim());
  const telling = lines.find((line) => !/^(import |from \S+ import |\[.*\]$)/.test(line));
  return el("span", `headline ${part?.kind ?? ""}`, clip(telling ?? lines[0] ?? "", PREVIEW));
}

function timelineRow(entry) {
  const tags = ["error", "miss"].filter((name) => entry.marks.has(name));
  if (entry.kind === "cell") tags.push("user");
  if (entry.kind === "undo" && entry.parts.some(({ tone }) => tone === "warning")) tags.push("partial");
  if (entry.folded_by !== null) tags.push("folded");
  if (entry.undone) tags.push("undone");
  const row = el(
    "div",
    `item is-${entry.kind}${entry.folded_by === null && !entry.undone ? "" : " gone"}`,
    el("span", "place", entry.name),
    headline(entry),
    tags.map((name) => el("span", `tag ${name}`, name)),
  );
  return Object.assign(row, { id: `entry-${entry.index}`, role: "option" });
}

// In groups, so that the browser can skip whole those that are out of view.
function showTimeline(entries) {
  $("timeline").replaceChildren();
  for (let start = 0; start < entries.length; start += GROUP) {
    const rows = entries.slice(start, start + GROUP).map((entry) => entry.row);
    const group = $("timeline").appendChild(el("div", "group", rows));
    group.style.setProperty("--rows", rows.length);
  }
}

function diffLines(text) {
  const names = { "+": "line-added", "-": "line-removed" };
  return text.split("\n").map((line) => el("span", names[line[0]] ?? "", `${line}\n`));
}

// Whether a part, or one of a child's, holds what is searched for.
function holds({ kind, label, text, parts = [] }, pattern) {
  const searched = kind === "detail" ? `${label}\n${text}` : text;
  return searched.search(pattern) >= 0 || parts.some((part) => holds(part, pattern));
}

function partView(part, pattern) {
  const { kind, label, text, tone = "", aside, url, parts = [] } = part;
  const className = `part ${kind} ${tone}`;
  if (kind === "image") return el("p", className, Object.assign(el("img"), { src: url, alt: text }));
  if (kind === "note") return el("p", className, el("b", "", label), el("span", "text", text));
  if (kind === "step") return el("h4", "", label);
  const colour = { code: python, delta: python, diff: diffLines }[kind];
  const body = kind === "child" ? partsView(parts, pattern) : el("pre", "text", colour ? colour(text) : text);
  const title = [label, el("small", "", aside)];
  if (kind !== "detail" && kind !== "child") return el("section", className, el("h3", "", title), body);
  const summary = el("summary", "", title, el("span", "preview", clip(text, PREVIEW)));
  const open = pattern ? holds(part, pattern) : kind === "child" && tone !== "";
  return Object.assign(el("details", className, summary, body), { open });
}

function gathered(parts) {
  const runs = [];
  for (const part of parts) {
    if (part.kind === "detail" && runs.at(-1)?.[0].kind === "detail") runs.at(-1).push(part);
    else runs.push([part]);
  }
  return runs.flatMap((run) => {
    if (run.length <= MOST_DETAILS) return run;
    const text = run.map((part) => `${part.label}: ${part.text}`).join("\n");
    return { kind: "detail", label: plural(run.length, "call"), text };
  });
}

const partsView = (parts, pattern) => el("div", "parts", gathered(parts).map((part) => partView(part, pattern)));

function entryView(entry, entries, pattern) {
  const view = partsView(entry.parts, pattern);
  const note = (label, ...words) => view.prepend(el("p", "part note", el("b", "", label), el("span", "", words)));
  if (entry.folded_by !== null) {
    const by = entries[entry.folded_by];
    const link = Object.assign(el("a", "", `a later ${by.name}`), { href: `#${by.address}` });
    note("Folded", "After ", link, ", the model saw only a gist of this.");
  }
  if (entry.undone) note("Undone", "This was later taken back.");
  return view;
}

// How the workspace differs between the ends of two entries, as `diff --files` lists it.
function filesBetween(entries, from, to) {
  const net = new Map();
  for (const { files } of entries.slice(Math.min(from, to) + 1, Math.max(from, to) + 1)) {
    for (const [path, before, after] of files) net.set(path, [net.get(path)?.[0] ?? before, after]);
  }
  const paths = [...net.keys()].filter((path) => net.get(path)[0] !== net.get(path)[1]).sort();
  const parents = new Set(paths.map((path) => path.slice(0, Math.max(path.lastIndexOf("/"), 0))));
  return paths.flatMap((path) => {
    const [before, after] = from <= to ? net.get(path) : net.get(path).toReversed();
    const kind = !before ? "added" : after ? "changed" : "removed";
    return parents.has(path) && kind !== "changed" ? [] : `${kind} ${path}`;
  });
}

function elapsed(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
