// Text into elements. Nothing on this page is ever parsed as markup.

const $ = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en-US");
const plural = (n, word) => `${count(n)} ${word}${n === 1 ? "" : "s"}`;

const CONTROLS = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const PYTHON = new RegExp(
  [
    /(?<comment>#.*)/,
    /(?<string>\b[rbf]{1,2}(?=["'])|"""[^]*?"""|'''[^]*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')/,
    /\b(?<constant>True|False|None|\d[\w.]*)/,
    /\b(?<keyword>and|as|assert|async|await|break|class|continue|def|del|elif|else|except|finally|for|from|global|if|import|in|is|lambda|nonlocal|not|or|pass|raise|return|try|while|with|yield)\b/,
  ].map((part) => part.source).join("|"),
  "g",
);
const MOST_COLOURED = 20_000; // characters; more would hold up stepping

// Control characters are spelled out, so that none hides or reorders what is read.
function visible(text) {
  const spell = (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return text.replaceAll("\r\n", "\n").replace(CONTROLS, spell);
}

function el(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

function python(code) {
  if (code.length > MOST_COLOURED) return [code];
  const pieces = [];
  let end = 0;
  for (const match of code.matchAll(PYTHON)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    pieces.push(code.slice(end, match.index), el("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  return [...pieces, code.slice(end)];
}

// The ranges where `pattern` occurs in each of `elements`, even across colours.
function* occurrences(elements, pattern) {
  for (const element of elements) {
    const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
    let node = walker.nextNode();
    let passed = 0;
    const locate = (offset) => {
      for (; offset > passed + node.length; node = walker.nextNode()) passed += node.length;
      return [node, offset - passed];
    };
    for (const match of element.textContent.matchAll(pattern)) {
      const range = new Range();
      range.setStart(...locate(match.index));
      range.setEnd(...locate(match.index + match[0].length));
      yield range;
    }
  }
}

// Scrolls only `pane`, and only if it must; scrollIntoView would move a narrow page as well.
function reveal(pane, target) {
  const [outer, inner] = [pane.getBoundingClientRect(), target.getBoundingClientRect()];
  const margin = Math.min(56, outer.height / 4);
  const below = Math.max(inner.bottom + margin - outer.bottom, 0);
  pane.scrollTop += Math.min(inner.top - margin - outer.top, below);
}

function revealEnd(pane, target) {
  pane.scrollTop += Math.max(target.getBoundingClientRect().bottom + 12 - pane.getBoundingClientRect().bottom, 0);
}
