// The history of one key, as `blame` gives it. A path is a list of keys: literals, or indexes.

const MOST_EDITS = 300; // listed until more is asked
const BRACKETED = /^\[(?:(\d+)|("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'))\]/;

const pathText = (keys) => `session${keys.map((key) => `[${key}]`).join("")}`;

const childOf = (node, key) => (node instanceof Map ? node.get(key) : Array.isArray(node) ? node[key] : undefined);
const literalsOf = (name) => [JSON.stringify(name), `'${name}'`];

// Each key that a path's text may begin with, and the text after it. A name may hold dots itself.
function* firstKeys(text) {
  const [found, index, quoted] = BRACKETED.exec(text) ?? [];
  if (found) {
    const keys = index ? [Number(index)] : [quoted, ...literalsOf(quoted.slice(1, -1))];
    for (const key of keys) yield [key, text.slice(found.length)];
  } else if (text[0] === ".") {
    for (const { index: end } of text.matchAll(/(?<=.)[.[]|$/g)) {
      for (const key of literalsOf(text.slice(1, end))) yield [key, text.slice(end)];
    }
  }
}

function resolved(node, text) {
  if (node === undefined) return null;
  if (!text) return [];
  for (const [key, rest] of firstKeys(text)) {
    const keys = resolved(childOf(node, key), rest);
    if (keys) return [key, ...keys];
  }
  return null;
}

// The keys of `cart.items[0]` or `session["cart"]["items"][0]`. Null if they never existed.
function pathOf(entries, query) {
  const text = query.startsWith("session[") ? query.slice("session".length) : `.${query}`;
  for (const { state } of replayed(entries)) {
    const keys = resolved(state, text);
    if (keys) return keys;
  }
  return null;
}

// The path of the outermost key that ever had this name, for those who remember only that.
function pathOfName(entries, name) {
  const [seen, wanted] = [new WeakSet(), literalsOf(name)];
  let found = null;
  for (const { state } of replayed(entries)) {
    const level = [[[], state]];
    for (const [keys, dict] of level) {
      const key = wanted.find((each) => dict.has(each));
      if (key && (!found || keys.length + 1 < found.length)) found = [...keys, key];
      seen.add(dict);
      for (const [inner, value] of dict) if (value instanceof Map && !seen.has(value)) level.push([[...keys, inner], value]);
    }
  }
  return found;
}

// Each update that changed the key, with its values before and after.
function historyOf(entries, keys) {
  const edits = [];
  let old;
  for (const { entry, update, state } of replayed(entries)) {
    const now = keys.reduce(childOf, state);
    if (!isEqual(old, now)) edits.push({ entry, update, old, now });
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

function editView({ entry, update, old, now }, keys, addressOf) {
  const [who, why] = update.causes[keys[0]];
  let [was, is] = [old, now].map((value) => (value === undefined ? "" : literal(value)));
  if (was.length > AROUND * 2 && is.length > AROUND * 2) [was, is] = edited(was, is, was[0] === '"');
  const value = el("span", "values", was && el("del", "", clip(was, PREVIEW)), is ? python(clip(is, 2 * PREVIEW)) : "deleted");
  const link = el("a", "edit", el("b", "", update.place), el("i", "", who), value, why && el("small", "preview", why));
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
