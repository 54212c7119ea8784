// Tokens per request, as stacked bars. It is drawn once; stepping only moves its cursor.

const SERIES = ["cached", "fresh", "output"];
const FEWEST_SLOTS = 24; // so that a short session's bars are not huge
const LABEL_WIDTHS = { turn: 48, break: 84 }; // in pixels

const sizeOf = (tokens) => tokens.cached + tokens.fresh + tokens.output;
const seriesName = (name, reported) => (name === "cached" && !reported ? "reused" : name);

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function roundedUp(n) {
  const unit = 10 ** Math.floor(Math.log10(n));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= n);
}

function sourceOf(requests) {
  const own = requests.filter(({ tokens }) => !tokens.reported).length;
  const meaning = "the host's own counts of the reused prefix, which a cache could serve at best.";
  if (!requests.length) return "The session has sent no request.";
  if (!own) return "As the provider reported them. Fresh tokens include those written to its cache.";
  if (own === requests.length) return `The provider reported no cache use, so these are ${meaning}`;
  const some = `${count(own)} of ${plural(requests.length, "request")}`;
  return `The provider reported no cache use for ${some}. Those paler bars are ${meaning}`;
}

function bars(requests, slots, top) {
  const picture = svg("svg", { viewBox: `0 0 ${slots} ${top}`, preserveAspectRatio: "none" });
  const gap = slots > 200 ? 0 : 0.09;
  const mixed = requests.some(({ tokens }) => tokens.reported);
  for (const [level, name] of SERIES.entries()) {
    const shapes = { solid: "", pale: "" };
    for (const [x, { tokens }] of requests.entries()) {
      const base = SERIES.slice(0, level).reduce((sum, lower) => sum + tokens[lower], 0);
      const shape = `M${x + gap} ${top - base}v${-tokens[name]}h${1 - 2 * gap}v${tokens[name]}z`;
      shapes[mixed && !tokens.reported ? "pale" : "solid"] += shape;
    }
    for (const [shade, d] of Object.entries(shapes)) {
      picture.append(svg("path", { d, class: `${name} ${shade}` }));
    }
  }
  return picture;
}

// Gives a function that moves the cursor, and the pin. `onPick` is told of a click on a bar.
function makeChart(entries, requests, onPick) {
  const slots = Math.max(requests.length, FEWEST_SLOTS);
  const top = roundedUp(requests.reduce((most, { tokens }) => Math.max(most, sizeOf(tokens)), 10));
  const plot = $("plot");
  const place = (element, slot, width = 0) => {
    element.style.left = `${(100 * slot) / slots}%`;
    element.style.width = `${(100 * width) / slots}%`;
    return element;
  };

  for (const share of [0, 0.5, 1]) {
    const label = (top * share).toLocaleString("en-US", { notation: "compact" });
    plot.appendChild(el("div", "grid", el("span", "", label))).style.bottom = `${100 * share}%`;
  }
  plot.append(bars(requests, slots, top));
  const cursor = plot.appendChild(el("div", "cursor"));
  const pin = plot.appendChild(el("div", "cursor pinned"));

  const slotOf = []; // by entry: how many requests came before it
  const slotWidth = plot.clientWidth / slots;
  const labelled = { turn: -Infinity, break: -Infinity };
  const mark = (kind, entry, slot) => {
    const hasRoom = (slot - labelled[kind]) * slotWidth >= LABEL_WIDTHS[kind] && slot < slots * 0.98;
    if (hasRoom) labelled[kind] = slot;
    const label = hasRoom && el("span", "", entry.cause || entry.name);
    const line = Object.assign(el("div", `mark ${kind}`, label), { title: entry.cause });
    if (label || kind === "break") plot.append(place(line, slot));
  };
  const causesAt = []; // by request: the breaks before it, and its miss
  let sent = 0;
  for (const entry of entries) {
    slotOf.push(sent);
    if (entry.kind === "turn") mark("turn", entry, sent);
    if (entry.marks.has("break")) mark("break", entry, sent);
    if (entry.marks.has("miss")) plot.append(place(el("div", "mark miss"), sent + 0.5));
    if (entry.marks.has("error") && entry.tokens) {
      plot.append(place(el("div", "mark error"), sent + 0.5));
    }
    if (entry.cause) (causesAt[sent] ??= []).push(entry.marks.has("miss") ? `miss: ${entry.cause}` : `break: ${entry.cause}`);
    if (entry.tokens) sent++;
  }

  const reported = requests.some(({ tokens }) => tokens.reported);
  const used = ["break", "miss", "error"].filter((name) => entries.some((e) => e.marks.has(name)));
  for (const name of [...SERIES, ...used]) {
    $("legend").append(el("span", "", el("i", name), seriesName(name, reported)));
  }
  $("source").textContent = sourceOf(requests);

  let selected;
  const read = ({ name, tokens, index }) => {
    const figure = (series) => `${count(tokens[series])} ${seriesName(series, tokens.reported)}`;
    $("readout").textContent = tokens ? `${name}: ${[...SERIES.map(figure), ...(causesAt[slotOf[index]] ?? [])].join(" · ")}` : "";
  };
  const under = (event) => {
    const box = plot.getBoundingClientRect();
    return requests[Math.floor(((event.clientX - box.left) / box.width) * slots)] ?? selected;
  };
  plot.onpointermove = (event) => read(under(event));
  plot.onpointerleave = () => read(selected);
  plot.onclick = (event) => onPick(under(event).index);

  return (entry, pinned) => {
    pin.hidden = !pinned;
    if (pinned) place(pin, slotOf[pinned.index], pinned.tokens ? 1 : 0);
    read((selected = entry));
    place(cursor, slotOf[entry.index], entry.tokens ? 1 : 0);
  };
}
