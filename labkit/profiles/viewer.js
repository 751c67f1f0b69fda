// Names are untrusted. They reach the page through textContent alone, and search is not a regex.
"use strict";
const ROW_PX = 19, SLIVER_PX = 2, LABEL_PX = 26, TABLE_ROWS = 100;
const WEIGHTS = { device: "Device time", host: "Host time", samples: "Samples", bytes: "Bytes allocated" };
const SCALES = {
  us: [[1e6, " s"], [1e3, " ms"], [1, " µs"], [1e-3, " ns"]],
  bytes: [[2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"]],
  samples: [],
};
const $ = (id) => document.getElementById(id);
const views = JSON.parse($("data").textContent);
let view, weight, unit, sides, totals, widths, children, focus, order, matches, holdsMatch;

function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function amount(value) {
  const [scale, suffix] = SCALES[unit].find(([least]) => Math.abs(value) >= least) ?? [];
  if (!scale) return value.toLocaleString("en") + (unit === "bytes" && value ? " B" : "");
  return Number((value / scale).toPrecision(3)).toLocaleString("en") + suffix;
}

const signed = (value) => (value > 0 ? "+" : value < 0 ? "−" : "") + amount(Math.abs(value));
const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
const nameOf = (node) => (node ? view.names[view.frames[node]] : "all");
const comparing = () => sides.length === 2;

function choices(parent, labels, chosen, choose) {
  parent.replaceChildren(...labels.map((label, index) => element("button", label, {
    ariaPressed: String(index === chosen), onclick: () => choose(index),
  })));
}

function show(index) {
  view = views[index];
  if (views.length > 1) choices($("tabs"), views.map((each) => each.sides.join(" → ")), index, show);
  $("warnings").textContent = view.warnings.map((text) => `⚠ ${text}`).join(" ");
  focus = 0;
  weigh(weight in view.weights ? weight : view.weight);
}

function weigh(chosen) {
  weight = chosen;
  ({ unit, sides } = view.weights[weight]);
  const all = Object.keys(view.weights);
  choices($("weights"), all.map((key) => WEIGHTS[key]), all.indexOf(weight), (i) => weigh(all[i]));
  totals = sides.map((side) => {
    const sums = Float64Array.from(side.nodeSelf);
    for (let node = sums.length - 1; node > 0; node--) sums[view.parents[node]] += sums[node];
    return sums;
  });
  // In a comparison a frame is as wide as both sides together, so that what went away still shows.
  widths = totals[0].map((value, node) => value + (totals[1]?.[node] ?? 0));
  children = view.parents.map(() => []);
  view.parents.forEach((parent, node) => node && widths[node] && children[parent].push(node));
  children.forEach((nodes) => nodes.sort((a, b) => widths[b] - widths[a]));
  while (focus && !widths[focus]) focus = view.parents[focus];
  order = comparing() ? 2 : 0;
  $("summary").textContent = sides
    .map((_, i) => `${view.sides[i]}: ${amount(totals[i][0])}`).join("  →  ");
  legend();
  search();
}

function legend() {
  $("legend").replaceChildren("Click a frame to zoom.");
  if (!comparing()) return;
  $("legend").append(" Width is both together.");
  for (const [change, text] of [[-1, "less"], [0, "the same"], [1, "more"]]) {
    const swatch = element("i");
    swatch.style.background = changeColour(change);
    $("legend").append(swatch, change ? `${text} in ${view.sides[1]}` : text);
  }
}

function changeColour(change) {
  const strength = Math.abs(change);
  return `hsl(${change > 0 ? 6 : 213} ${Math.min(85, 400 * strength)}% ${91 - 17 * strength}%)`;
}

function colour(node) {
  if (comparing()) return changeColour((totals[1][node] - totals[0][node]) / (widths[node] || 1));
  const name = nameOf(node);
  if (!node || name.startsWith("(")) return "#e4e7ec";
  let hash = 0;
  for (const letter of name.slice(0, 80)) hash = (hash * 31 + letter.codePointAt(0)) % 9973;
  const kernel = weight === "device" && !children[node].length;
  const hue = kernel ? 140 : name.startsWith("nn.Module") ? 196 : 14;
  return `hsl(${hue + (hash % 32)} ${kernel ? 52 : 84}% ${74 + (hash % 7)}%)`;
}

function search() {
  const query = $("search").value.toLowerCase();
  matches = view.names.map((name) => query !== "" && name.toLowerCase().includes(query));
  holdsMatch = view.frames.map((frame) => matches[frame]);
  const inside = [...holdsMatch];
  let found = 0;
  for (let node = 1; node < inside.length; node++) {
    if (inside[view.parents[node]]) inside[node] = true;
    else if (inside[node]) found += widths[node];
  }
  for (let node = inside.length - 1; node > 0; node--) {
    holdsMatch[view.parents[node]] ||= holdsMatch[node] && widths[node] > 0;
  }
  $("found").textContent = query && `${percent(found, widths[0])} matched`;
  $("frames").classList.toggle("searching", query !== "");
  draw();
  tabulate(query);
}

function draw() {
  const { clientWidth, scrollTop } = $("graph"), boxes = [], path = [];
  for (let node = focus; node; node = view.parents[node]) path.unshift(view.parents[node]);
  let rows = 0;
  function box(depth, left, width, node, merged = []) {
    rows = Math.max(rows, depth + 1);
    const top = depth * ROW_PX;
    if (top + ROW_PX < scrollTop || top > scrollTop + innerHeight) return;
    const label = merged.length ? `${merged.length} more` : nameOf(node);
    const frame = element("div", width < LABEL_PX ? "" : label, { className: "frame", node, merged });
    frame.classList.toggle("above", depth < path.length);
    frame.classList.toggle("match", merged.length ? merged.some((n) => holdsMatch[n]) : matches[view.frames[node]]);
    frame.style.cssText = `top:${top}px;left:${left}px;width:${Math.max(width, SLIVER_PX)}px;`
      + `background:${merged.length ? "#d0d5dd" : colour(node)}`;
    boxes.push(frame);
  }
  path.forEach((node, depth) => box(depth, 0, clientWidth, node));
  const scale = clientWidth / (widths[focus] || 1), todo = [[focus, path.length, 0]];
  while (todo.length) {
    let [node, depth, left] = todo.pop();
    box(depth, left, node === focus ? clientWidth : widths[node] * scale, node);
    const slivers = children[node].filter((child) => widths[child] * scale < SLIVER_PX);
    for (const child of children[node].slice(0, children[node].length - slivers.length)) {
      todo.push([child, depth + 1, left]);
      left += widths[child] * scale;
    }
    const sliversPx = slivers.reduce((sum, child) => sum + widths[child] * scale, 0);
    if (sliversPx >= SLIVER_PX / 4 || slivers.some((child) => holdsMatch[child])) {
      box(depth + 1, Math.min(left, clientWidth - SLIVER_PX), sliversPx, node, slivers);
    }
  }
  $("frames").style.height = `${rows * ROW_PX}px`;
  $("frames").replaceChildren(...boxes);
  $("reset").disabled = !focus;
}

function tabulate(query) {
  const [first, second] = sides, share = (value) => percent(value, totals[0][0]);
  const change = (key) => (name) => second[key][name] - first[key][name];
  const columns = comparing()
    ? [
      ...sides.map((side, i) => [`self, ${view.sides[i]}`, (name) => side.nameSelf[name], amount]),
      ["change in self", change("nameSelf"), signed], ["change in total", change("nameTotal"), signed],
    ]
    : [["self", "nameSelf"], ["total", "nameTotal"]].flatMap(([title, key]) => [
      [title, (name) => first[key][name], amount], [`${title} %`, (name) => first[key][name], share],
    ]);
  const head = element("tr");
  head.append(element("th", "frame"), ...columns.map(([title], index) => element("th", title, {
    title, ariaSort: index === order ? "descending" : null,
    onclick: () => { order = index; tabulate(query); },
  })));
  const key = columns[order][1];
  const names = [...view.names.keys()]
    .filter((name) => (!query || matches[name]) && sides.some((side) => side.nameTotal[name]))
    .sort((a, b) => Math.abs(key(b)) - Math.abs(key(a)));
  document.querySelector("thead").replaceChildren(head);
  document.querySelector("tbody").replaceChildren(...names.slice(0, TABLE_ROWS).map((name) => {
    const text = view.names[name];
    const row = element("tr", "", { onclick: () => { $("search").value = text === $("search").value ? "" : text; search(); } });
    row.append(element("td", text, { title: text }), ...columns.map(([, value, format]) => element(
      "td", format(value(name)),
      { className: format === signed && value(name) ? (value(name) > 0 ? "more" : "less") : "" },
    )));
    return row;
  }));
}

function hover({ target: { node, merged }, clientX, clientY }) {
  const tip = $("tip");
  tip.hidden = node === undefined;
  if (tip.hidden) return;
  tip.replaceChildren(element("b", merged.length ? `${merged.length} too thin to draw` : nameOf(node)));
  sides.forEach((side, i) => {
    const both = (value) => `${amount(value)} (${percent(value, totals[i][0])})`;
    const text = merged.length
      ? `total ${both(merged.reduce((sum, child) => sum + totals[i][child], 0))}`
      : `self ${both(side.nodeSelf[node])} · total ${both(totals[i][node])}`;
    tip.append(element("div", comparing() ? `${view.sides[i]}: ${text}` : text));
  });
  tip.style.left = "0";
  tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${Math.min(clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
}

function zoom(node) {
  focus = node;
  $("tip").hidden = true;
  draw();
}

$("frames").onclick = ({ target: { node, merged } }) => {
  // Slivers of the frame that is zoomed already can get no wider, so go into the first of note.
  if (merged?.length && node === focus) zoom(merged.find((child) => holdsMatch[child]) ?? merged[0]);
  else if (node !== undefined) zoom(node);
};
$("frames").onmousemove = hover;
$("frames").onmouseleave = () => { $("tip").hidden = true; };
$("reset").onclick = () => zoom(0);
$("search").oninput = search;
$("graph").onscroll = draw;
document.addEventListener("keydown", ({ key }) => key === "Escape" && zoom(0));
show(0);
// Also when a folded section of a report opens: until then the graph has no width.
let drawnPx = $("graph").clientWidth;
new ResizeObserver(() => {
  if (drawnPx === $("graph").clientWidth) return;
  drawnPx = $("graph").clientWidth;
  requestAnimationFrame(draw);
}).observe($("graph"));
