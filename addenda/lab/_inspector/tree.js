// The dict as a tree, with what one entry added, changed and removed.

const SIGNS = { added: "+", changed: "~", removed: "−" };
const MOST_ROWS = 20; // of a container; past them, only what moved is listed until more is asked
const PREVIEW = 120; // characters
const AROUND = 30; // characters, on each side of a string's edit

const isContainer = (value) => typeof value === "object";
const alike = (a, b) => isContainer(a) && isContainer(b) && a.constructor === b.constructor;
const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);

function statusOf(old, now) {
  if (old === undefined) return "added";
  if (now === undefined) return "removed";
  if (old === now || literal(old) === literal(now)) return "same";
  return alike(old, now) ? "within" : "changed";
}

// Two versions of a long string, each cut down to what differs, with a little around it.
function edited(old, now, isText = true) {
  let [start, end] = [0, 0];
  const most = Math.min(old.length, now.length);
  while (start < most && old[start] === now[start]) start++;
  while (end < most - start && old.at(-1 - end) === now.at(-1 - end)) end++;
  const [from, rest] = [Math.max(start - AROUND, 0), Math.max(end - AROUND, 0)];
  const quote = isText ? '"' : "";
  const cut = (text) => `${from ? `${quote}…` : ""}${text.slice(from, text.length - rest)}${rest ? `…${quote}` : ""}`;
  return [cut(old), cut(now)];
}

function tally(before, after, counts = { added: 0, changed: 0, removed: 0 }) {
  for (const [, old, now] of aligned(before, after)) {
    const status = statusOf(old, now);
    if (status === "within") tally(old, now, counts);
    else if (status !== "same") counts[status]++;
  }
  return counts;
}

// `lively` has the top-level keys that start open. `onKey` is told of a click on a key, and `onFind`
// of one on its "find".
function makeTree(lively, onKey, onFind) {
  const opened = new Map(); // by path: the reader's choices, which hold from step to step
  const whole = new Set();
  let drawn = new Map(); // the rows on the page, by what they show
  let shown;

  function* children(before, after, path, depth) {
    let [listed, moved, skipped] = [0, 0, 0];
    for (const [key, old, now] of aligned(before, after)) {
      const status = statusOf(old, now);
      const fits = status === "same" ? listed < MOST_ROWS : moved++ < MOST_ROWS * 10;
      if (fits || !depth || whole.has(path)) {
        if (skipped) yield more(skipped, path, depth);
        [listed, skipped] = [listed + 1, 0];
        yield* rows(String(key), old, now, status, `${path}[${key}]`, depth);
      } else skipped++;
    }
    if (skipped) yield more(skipped, path, depth);
  }

  function* rows(key, old, now, status, path, depth) {
    const value = now ?? old;
    const size = isContainer(value) ? (value.size ?? value.length) : 0;
    const opens = size > 0 || status === "within";
    const isLongAndNew = now !== undefined && status !== "same" && literal(now).length > 48;
    const byDefault = status === "within" || (depth ? isLongAndNew && depth < 3 : lively.has(key));
    const open = opens && (opened.get(path) ?? byDefault);

    const isEdit = status === "changed" && [old, now].every((v) => !isContainer(v) && v.length > PREVIEW);
    const [before, after] = isEdit ? edited(old, now) : [old, value];
    const text = opens ? clip(literal(value), PREVIEW) : literal(after);
    const summary = open && plural(size, Array.isArray(value) ? "item" : "key");
    const was = status === "changed" && clip(literal(before), isEdit ? 10 * PREVIEW : PREVIEW);
    const facts = { key, path, depth, status, opens, open, text: summary || text, was };
    const signature = JSON.stringify(facts);
    yield [signature, drawn.get(signature) ?? rowView(facts)];
    if (open) {
      const none = new value.constructor();
      yield* children(alike(old, value) ? old : none, now ?? none, path, depth + 1);
    }
  }

  function rowView({ key, path, depth, status, opens, open, text, was }) {
    const name = el("button", "key", key.replace(/^"(.+)"$/s, "$1"));
    name.title = "Show this key's history";
    if (opens) name.ariaExpanded = open;
    name.onclick = () => {
      if (opens) redraw(path, () => opened.set(path, !open));
      onKey(path);
    };
    const content = open
      ? el("span", "size", text)
      : el("span", opens ? "value preview" : "value", python(text));
    const find = el("button", "find", "find");
    find.title = "List only the steps that changed this key";
    find.tabIndex = -1;
    find.onclick = () => onFind(path);
    const values = el("span", "values", was && el("del", "", was), content);
    const row = line(status, depth, name, values, find);
    row.dataset.path = path;
    return row;
  }

  function more(skipped, path, depth) {
    const button = el("button", "more", `… ${count(skipped)} more`);
    button.onclick = () => redraw(path, () => whole.add(path));
    const row = line("", depth, button);
    return [row, row];
  }

  function line(status, depth, ...content) {
    const row = el("div", `row ${status}`, el("span", "sign", SIGNS[status]), content);
    row.style.setProperty("--depth", depth);
    return row;
  }

  // Most rows are the same from step to step, and one left in place costs no layout.
  function draw() {
    const wanted = new Map(children(...shown, "session", 0));
    for (const [signature, row] of drawn) if (!wanted.has(signature)) row.remove();
    let next = $("tree").firstChild;
    for (const row of wanted.values()) {
      if (row === next) next = next.nextSibling;
      else $("tree").insertBefore(row, next);
    }
    drawn = wanted;
  }

  function redraw(path, change) {
    change();
    draw();
    $("tree").querySelector(`[data-path="${CSS.escape(path)}"] button`)?.focus();
  }

  return (before, after) => {
    shown = [before, after];
    draw();
    const moved = Object.entries(tally(before, after)).filter(([, n]) => n);
    const tags = moved.map(([status, n]) => el("span", `tag ${status}`, `${count(n)} ${status}`));
    $("moved").replaceChildren(...(tags.length ? tags : ["nothing moved"]));
  };
}
