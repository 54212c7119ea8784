// The history of one key, as `blame` gives it. A path is a list of keys: literals, or indexes.

const MOST_EDITS = 300; // listed until more is asked
const KEY = /\[(\d+)\]|\[("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\]|\.([^.[\]\s]+)/y;

const pathText = (keys) => `session${keys.map((key) => `[${key}]`).join("")}`;

// From `cart.items[0]` or `session["cart"]["items"][0]`. Null for any other text.
function parsePath(query) {
  const text = query.startsWith("session[") ? query.slice("session".length) : `.${query}`;
  const keys = [];
  for (KEY.lastIndex = 0; KEY.lastIndex < text.length; ) {
    const [found, index, quoted, name] = KEY.exec(text) ?? [];
    if (!found) return null;
    const isLiteral = quoted && (quoted[0] === '"' || quoted.includes('"'));
    keys.push(index ? Number(index) : isLiteral ? quoted : JSON.stringify(name ?? quoted.slice(1, -1)));
  }
  return keys;
}

// The path of the outermost key with this literal, for those who remember only its name.
function pathOfName(state, key) {
  const level = [[[], state]];
  for (const [keys, dict] of level) {
    if (dict.has(key)) return [...keys, key];
    for (const [name, value] of dict) if (value instanceof Map) level.push([[...keys, name], value]);
  }
  return null;
}

function valueAt(state, keys) {
  const step = (node, key) => (node instanceof Map ? node.get(key) : Array.isArray(node) ? node[key] : undefined);
  return keys.reduce(step, state);
}

// Each entry that changed the key, with its values before and after.
function historyOf(entries, keys) {
  const edits = [];
  let [state, old] = [new Map(), undefined];
  for (const entry of entries) {
    state = past(state, entry);
    const now = valueAt(state, keys);
    if (now !== old && !isEqual(old, now)) edits.push({ entry, old, now });
    old = now;
  }
  return edits;
}

// A new block may put the keys of a dict in another order, which changes nothing.
function isEqual(a, b) {
  if (a === b || !alike(a, b)) return a === b;
  if (Array.isArray(a)) return a.length === b.length && a.every((item, i) => isEqual(item, b[i]));
  return a.size === b.size && [...a].every(([key, item]) => isEqual(item, b.get(key)));
}

function editView({ entry, old, now }, keys, addressOf) {
  const who = entry.by[keys[0]] ?? "host";
  let [was, is] = [old, now].map((value) => (value === undefined ? "" : literal(value)));
  if (was.length > AROUND * 2 && is.length > AROUND * 2) [was, is] = edited(was, is, was[0] === '"');
  const calls = entry.parts.filter(({ label }) => label.startsWith("Called "));
  const why = {
    application: calls.map(({ label, text }) => `after ${label.slice("Called ".length)}(${text})`).join(", "),
    cell: entry.parts.findLast(({ kind }) => kind === "code")?.text,
  }[who];
  const value = el("span", "values", was && el("del", "", clip(was, PREVIEW)), is ? python(clip(is, 2 * PREVIEW)) : "deleted");
  const link = el("a", "edit", el("b", "", entry.name), el("i", "", who), value, why && el("small", "preview", clip(why, PREVIEW)));
  link.dataset.index = entry.index;
  link.href = `#${addressOf(entry)}`;
  return link;
}

function showHistory(keys, edits, addressOf, most = MOST_EDITS) {
  $("history").hidden = !keys;
  if (!keys) return;
  $("history-name").replaceChildren(visible(pathText(keys)));
  $("history-name").title = pathText(keys);
  $("history-count").textContent = plural(edits.length, "change");
  const more = edits.length > most && el("button", "more", `… ${count(edits.length - most)} more`);
  if (more) more.onclick = () => showHistory(keys, edits, addressOf, Infinity);
  $("edits").replaceChildren(...edits.slice(0, most).map((edit) => editView(edit, keys, addressOf)), more || "");
}
