// Names are untrusted. They reach the page through textContent or the canvas alone, and search is
// not a regex.
"use strict";
const ROW_PX = 19, SLIVER_PX = 2, LABEL_PX = 26;
const SCALES = {
  us: [[1e6, " s"], [1e3, " ms"], [1, " µs"], [1e-3, " ns"]],
  bytes: [[2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"]],
  samples: [],
};
const $ = (id) => document.getElementById(id);
const isDark = () => document.documentElement.classList.contains("dark");
const rootStyle = getComputedStyle(document.documentElement);
const themed = (name) => rootStyle.getPropertyValue(`--${name}`);

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function inUnit(value, unit) {
  const [scale, suffix] = SCALES[unit].find(([least]) => Math.abs(value) >= least) ?? [];
  if (!scale) return value.toLocaleString("en") + (unit === "bytes" && value ? " B" : "");
  return Number((value / scale).toPrecision(3)).toLocaleString("en") + suffix;
}

const time = (us) => inUnit(us, "us");
const size = (bytes) => inUnit(bytes, "bytes");
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;

// Kernels are green, modules blue and the rest orange. Text has a contrast of 4.5:1 on each.
function nameColour(name, isKernel) {
  if (name.startsWith("(")) return themed("plain");
  let hash = 0;
  for (const letter of name.slice(0, 80)) hash = (hash * 31 + letter.codePointAt(0)) % 9973;
  const hue = (isKernel ? 140 : name.startsWith("nn.Module") ? 196 : 14) + (hash % 32);
  if (isDark()) return `hsl(${hue} ${isKernel ? 45 : 58}% ${(isKernel ? 23 : 25) + (hash % 7)}%)`;
  return `hsl(${hue} ${isKernel ? 52 : 84}% ${74 + (hash % 7)}%)`;
}

function choices(parent, labels, chosen, choose) {
  const hadFocus = parent.contains(document.activeElement);
  parent.replaceChildren(...labels.map((label, index) => element("button", label, {
    ariaPressed: String(index === chosen), onclick: () => choose(index),
  })));
  if (hadFocus) parent.children[chosen]?.focus();
}

function swatch(colour) {
  const box = element("i");
  box.style.background = colour;
  return box;
}

function tableOf(head, rows, className = "") {
  const table = element("table", "", { className });
  table.createTHead().insertRow().append(...head);
  table.createTBody().append(...rows);
  return table;
}

// A column is its title, its cell's text for an item, and a class: "name" for text, and "extra" if
// a narrow screen can do without it.
function listing(columns, items, choose) {
  const head = columns.map(([title, , className = ""]) => element("th", title, { className }));
  return tableOf(head, items.map((item) => {
    const row = element("tr", "", { tabIndex: 0, onclick: () => choose(item) });
    row.onkeydown = ({ key }) => key === "Enter" && choose(item);
    row.append(...columns.map(([, text, className = ""]) => element(
      "td", text(item), { className, title: text(item) },
    )));
    return row;
  }), "listing");
}

// The first line is the title. Without lines, the tip is hidden.
function showTip(lines = [], { clientX, clientY } = {}) {
  const tip = $("tip");
  tip.hidden = !lines.length;
  if (tip.hidden) return;
  tip.replaceChildren(...lines.filter(Boolean).map((line, i) => element(i ? "div" : "b", line)));
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
}
