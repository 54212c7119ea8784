// The page: which entry is selected, which are listed, and the keys that change either.

const { sessions, models, cost, entries } = JSON.parse($("data").textContent);
const MOST_HIGHLIGHTS = 500;

const named = new Map();
for (const [index, entry] of entries.entries()) {
  const nth = (named.get(entry.name) ?? 0) + 1;
  named.set(entry.name, nth);
  entry.index = index;
  entry.address = nth > 1 ? `${entry.name}-${nth}` : entry.name;
  entry.marks = marksOf(entry);
  entry.row = timelineRow(entry);
  entry.row.onclick = () => select(index);
}
const requests = entries.filter((entry) => entry.tokens);
const lively = new Set(
  requests.flatMap(({ updates }) => updates.flatMap(({ causes }) => Object.keys(causes))),
);
const statesAt = statesOf(entries);
const showTree = makeTree(
  lively,
  (path) => follow(pathOf(entries, path)),
  (path) => {
    $("search").value = path;
    filter();
  },
);
const showCursor = makeChart(entries, requests, select);

const isAbout = {
  turn: ({ marks }) => marks.has("turn"),
  error: ({ marks }) => marks.has("error"),
  cache: ({ marks }) => marks.has("break") || marks.has("miss"),
};
let current = entries[0];
let listed = entries;
let pattern = null;
let pinned = null; // the entry that the dict is compared with, in place of the one before
let followed = null; // the key whose history is shown

const addressOf = (entry) => (pinned ? `${pinned.address}..` : "") + entry.address;
let addressTimer;

function select(index) {
  if (index === undefined) return;
  current.row.ariaSelected = false;
  current = entries[index];
  current.row.ariaSelected = true;
  $("timeline").setAttribute("aria-activedescendant", current.row.id);
  $("name").textContent = current.name;
  $("when").textContent = `${elapsed(current.time - entries[0].time)} into the session`;
  const article = ["step", "turn", "cell"].includes(current.kind) ? "" : "the ";
  const alone = `The dict ${index ? "after" : "at"} ${article}${current.name}`;
  $("tree-name").textContent = pinned ? `${pinned.name} → ${current.name}` : alone;
  $("notice").hidden = true;
  $("entry").replaceChildren(entryView(current, entries, pattern));
  showCursor(current, pinned);
  const [before, after] = statesAt(index);
  showTree(pinned ? statesAt(pinned.index)[1] : index ? before : after, after);
  const files = pinned ? filesBetween(entries, pinned.index, index) : [];
  $("files").hidden = !files.length;
  $("files").firstElementChild.textContent = `Files that differ: ${count(files.length)}`;
  $("files").lastElementChild.replaceChildren(visible(files.join("\n")));
  $("entry").scrollTop = 0;
  const failed = [...$("entry").querySelectorAll(".result.error .text")].at(-1);
  if (failed) revealEnd($("entry"), failed); // a traceback follows all that was printed
  markInHistory();
  const moved = $("tree").querySelector(".added, .changed, .removed");
  if (moved) reveal($("tree"), moved);
  if (current.row.isConnected) reveal($("timeline"), current.row);
  highlight();
  // Browsers throttle a page that changes its address at the rate of a held key.
  clearTimeout(addressTimer);
  if (location.protocol === "about:") return; // in a notebook's frame, which has no address
  addressTimer = setTimeout(() => history.replaceState(null, "", `#${addressOf(current)}`), 150);
}

function pin(entry) {
  pinned?.row.classList.remove("pinned");
  pinned = entry;
  pinned?.row.classList.add("pinned");
  $("pin").textContent = pinned ? "Unpin" : "Pin";
  $("pin").ariaPressed = Boolean(pinned);
  if (followed) follow(followed); // its links hold the pin
}

function togglePin() {
  pin(pinned ? null : current);
  select(current.index);
}

// Shows a key's history, and gives it. A key that never existed has none.
function follow(keys) {
  const edits = keys ? historyOf(entries, keys) : [];
  followed = edits.length ? keys : null;
  showHistory(followed, edits, addressOf);
  markInHistory();
  return edits;
}

function markInHistory() {
  $("edits").querySelector("[aria-current]")?.removeAttribute("aria-current");
  const link = $("edits").querySelector(`[data-index="${current.index}"]`);
  if (link && followed) {
    link.ariaCurrent = true;
    reveal($("edits"), link);
  }
}

// The entries that changed the key at this path. A lone name may be any text too, so it gives null.
function changesOf(query) {
  const keys = query && pathOf(entries, query);
  const edits = follow(keys || (query && pathOfName(entries, query)));
  const isPath = keys && (keys.length > 1 || query.startsWith("session["));
  return isPath ? new Set(edits.map(({ entry }) => entry)) : null;
}

function highlight() {
  const ranges = [];
  const texts = document.querySelectorAll("#entry .text, #tree .key, #tree .value");
  for (const range of pattern ? occurrences(texts, pattern) : []) {
    if (ranges.push(range) === MOST_HIGHLIGHTS) break;
  }
  CSS.highlights?.set("found", new Highlight(...ranges));
  if ($("entry").contains(ranges[0]?.startContainer ?? null)) reveal($("entry"), ranges[0]);
}

function filter() {
  const [query, only] = [$("search").value, isAbout[$("only").value]];
  pattern = query ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi") : null;
  const has = (part) => holds(part, pattern);
  const changers = changesOf(query.trim());
  const isFound = (entry) =>
    changers ? changers.has(entry) : !pattern || entry.name === query || entry.parts.some(has);
  listed = entries.filter((entry) => (!only || only(entry)) && isFound(entry));
  showTimeline(listed);
  $("found").textContent = pattern || only ? `${count(listed.length)} found` : "";
  select((current.row.isConnected ? current : (listed[0] ?? current)).index);
}

const next = (test = Boolean) => listed.find((e) => e.index > current.index && test(e));
const previous = (test = Boolean) => listed.findLast((e) => e.index < current.index && test(e));
const MOVES = {
  ArrowRight: next,
  ArrowDown: next,
  j: next,
  ArrowLeft: previous,
  ArrowUp: previous,
  k: previous,
  Home: () => listed[0],
  End: () => listed.at(-1),
  t: () => next(isAbout.turn),
  T: () => previous(isAbout.turn),
  e: () => next(isAbout.error),
  E: () => previous(isAbout.error),
  b: () => next(isAbout.cache),
  B: () => previous(isAbout.cache),
};

function onKey({ key, shiftKey, target }) {
  const typing = target === $("search");
  if (key === "Escape") {
    $("search").value = $("only").value = "";
    $("timeline").focus({ preventScroll: true });
    filter();
  } else if (typing && key === "Enter") {
    select((shiftKey ? (previous() ?? listed.at(-1)) : (next() ?? listed[0]))?.index);
  } else if (target === $("only") || (typing && key !== "ArrowDown" && key !== "ArrowUp")) {
    return false;
  } else if (key === "/") {
    $("search").focus();
    $("search").select();
  } else if (key === "p") {
    togglePin();
  } else if (Object.hasOwn(MOVES, key)) {
    select(MOVES[key]()?.index);
  } else return false;
  return true;
}

function totals() {
  const sum = (name) => requests.reduce((total, { tokens }) => total + tokens[name], 0);
  const having = (mark) => entries.filter(({ marks }) => marks.has(mark)).length;
  const input = sum("cached") + sum("fresh");
  const reported = requests.every(({ tokens }) => tokens.reported);
  const figures = [
    ["turns", count(having("turn"))],
    ["steps", count(requests.length)],
    ["errors", count(having("error"))],
    ["breaks", count(having("break"))],
    ["tokens in", count(input)],
    [seriesName("cached", reported), input && `${((100 * sum("cached")) / input).toFixed(1)}%`],
    ["cost", cost && `$${cost.toFixed(cost < 1 ? 4 : 2)}`],
  ];
  const view = ([name, figure]) => el("div", "", el("dt", "", name), el("dd", "", figure));
  return figures.filter(([, figure]) => figure).map(view);
}

function goToAddress() {
  const names = new URLSearchParams(`at=${location.hash.slice(1)}`).get("at").split("..").filter(Boolean);
  const isAt = (name) => (entry) => entry.updates.some(({ place }) => place === name); // as `blame` names it
  const found = names.map((name) => entries.find(({ address }) => address === name) ?? entries.find(isAt(name)));
  pin((names.length > 1 && found[0]) || null);
  select((found.at(-1) ?? requests[0] ?? entries[0]).index);
  const missing = names.filter((_, n) => !found[n]);
  $("notice").hidden = !missing.length;
  $("notice").replaceChildren(visible(`This session has no step ${clip(missing.join(" or "), PREVIEW)}.`));
}

// A browser may refuse storage, as it does in a notebook's frame.
function storedTheme(chosen) {
  try {
    if (chosen) localStorage.setItem("addenda-theme", chosen);
    return localStorage.getItem("addenda-theme") ?? "";
  } catch {
    return chosen ?? "";
  }
}

document.documentElement.style.colorScheme = storedTheme();
document.title = `${sessions[0]} · addenda`;
$("session").append(visible(sessions.join(" → ")));
$("models").append(visible(models.join(", ")));
$("totals").append(...totals());
showTimeline(entries);
$("search").oninput = filter;
$("only").onchange = filter;
$("theme").onclick = () => {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = storedTheme((style.colorScheme || system) === "dark" ? "light" : "dark");
};
$("pin").onclick = togglePin;
$("close").onclick = () => follow(null);
$("edits").onclick = (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  select(Number(link.dataset.index));
};
addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey && onKey(event)) event.preventDefault();
});
addEventListener("hashchange", goToAddress);
goToAddress();
