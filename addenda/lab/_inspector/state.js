// The dict at any entry, rebuilt from the deltas. A value is a Map, an array, or a scalar's Python
// literal. None is ever changed, so states share all that did not move.

const KEEP_EVERY = 32; // entries; a state between two kept ones is replayed

function decode(value) {
  if (typeof value === "string") return value;
  if (Array.isArray(value)) return value.map(decode);
  if (value.splice) return (text) => spliced(text, ...value.splice);
  return new Map(value.pairs.map(([key, item]) => [key, decode(item)]));
}

// Counts are of code points, as in Python.
function spliced(text, start, end, between) {
  const points = Array.from(text);
  return points.slice(0, start).join("") + between + points.slice(points.length - end).join("");
}

// `node` after one statement. With no value, it is a `del`. A function edits the old value.
function applied(node, [key, ...rest], value) {
  if (!rest.length && typeof value === "function") {
    value = value(node instanceof Map ? node.get(key) : node[key]);
  }
  if (node instanceof Map) {
    const copy = new Map(node);
    if (rest.length) copy.set(key, applied(node.get(key), rest, value));
    else if (value === undefined) copy.delete(key);
    else copy.set(key, value);
    return copy;
  }
  if (rest.length) return node.with(key, applied(node[key], rest, value));
  const [start, stop] = Array.isArray(key) ? key : [key, key + 1];
  const items = value === undefined ? [] : Array.isArray(key) ? value : [value];
  return [...node.slice(0, start), ...items, ...node.slice(Math.max(start, stop ?? Infinity))];
}

function past(state, { changes }) {
  return changes.reduce((dict, [path, value]) => applied(dict, path, value && decode(value)), state);
}

const pastEntry = (state, { updates }) => updates.reduce(past, state);

// Each update with its entry, and the dict after it.
function* replayed(entries) {
  let state = new Map();
  for (const entry of entries) {
    for (const update of entry.updates) yield { entry, update, state: (state = past(state, update)) };
  }
}

// Gives a function from an index to the dicts before and after that entry.
function statesOf(entries) {
  const kept = [new Map()];
  return (index) => {
    const nearest = Math.floor(index / KEEP_EVERY);
    for (let n = kept.length; n <= nearest; n++) {
      kept.push(entries.slice((n - 1) * KEEP_EVERY, n * KEEP_EVERY).reduce(pastEntry, kept[n - 1]));
    }
    const before = entries.slice(nearest * KEEP_EVERY, index).reduce(pastEntry, kept[nearest]);
    return [before, pastEntry(before, entries[index])];
  };
}

const literals = new WeakMap();

function literal(value) {
  if (typeof value === "string") return value;
  if (!literals.has(value)) {
    const text = Array.isArray(value)
      ? `[${value.map(literal).join(", ")}]`
      : `{${Array.from(value, ([key, item]) => `${key}: ${literal(item)}`).join(", ")}}`;
    literals.set(value, text);
  }
  return literals.get(value);
}

// Two dicts or two lists side by side, as [key, old, new], with undefined for what one lacks.
function aligned(before, after) {
  if (after instanceof Map) {
    const gone = [...before].filter(([key]) => !after.has(key));
    return [...Array.from(after, ([key, item]) => [key, before.get(key), item]), ...gone];
  }
  // An item is known by its text, so that one dropped from the front does not move all the rest.
  const [olds, news] = [before.map(literal), after.map(literal)];
  const [lastOld, lastNew] = [olds, news].map((all) => new Map(all.map((text, i) => [text, i])));
  const rows = [];
  for (let i = 0, j = 0; i < olds.length || j < news.length; ) {
    const [stays, wasThere] = [lastNew.get(olds[i]) >= j, lastOld.get(news[j]) >= i];
    const surplus = olds.length - i - (news.length - j);
    const paired = olds[i] === news[j] || (stays === wasThere && !(stays && surplus));
    if (i < olds.length && j < news.length && paired) rows.push([j, before[i++], after[j++]]);
    else if (j === news.length || (wasThere && (!stays || surplus > 0))) rows.push([i, before[i++]]);
    else rows.push([j, undefined, after[j++]]);
  }
  return rows;
}
