// The flame graph of one profile, or of two compared, and its table of frames.
const flame = (() => {
  const TABLE_ROWS = 100;
  const WEIGHTS = { device: "Device time", host: "Host time", samples: "Samples", bytes: "Bytes allocated" };
  let view, weight, unit, sides, totals, widths, children, focus, order, matches, holdsMatch;

  const amount = (value) => inUnit(value, unit);
  const signed = (value) => (value > 0 ? "+" : value < 0 ? "−" : "") + amount(Math.abs(value));
  const nameOf = (node) => (node ? view.names[view.frames[node]] : "all");
  const comparing = () => sides.length === 2;

  function open(chosen) {
    view = chosen;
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
      $("legend").append(swatch(changeColour(change)), change ? `${text} in ${view.sides[1]}` : text);
    }
  }

  function changeColour(change) {
    const strength = Math.abs(change);
    const [saturation, lightness] = isDark() ? [60, 21 + 15 * strength] : [85, 91 - 17 * strength];
    return `hsl(${change > 0 ? 6 : 213} ${Math.min(saturation, 400 * strength)}% ${lightness}%)`;
  }

  function colour(node) {
    if (comparing()) return changeColour((totals[1][node] - totals[0][node]) / (widths[node] || 1));
    return node ? nameColour(nameOf(node), weight === "device" && !children[node].length) : themed("plain");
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
        + `background:${merged.length ? themed("plain") : colour(node)}`;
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
    // A narrow screen shows two figures: the times themselves, or else their changes.
    const extra = (index) => ((comparing() ? index < 2 : index % 2) ? "extra" : "");
    const head = [element("th", "frame"), ...columns.map(([title], index) => element("th", title, {
      title, className: extra(index), ariaSort: index === order ? "descending" : null,
      onclick: () => { order = index; tabulate(query); },
    }))];
    const key = columns[order][1];
    const names = [...view.names.keys()]
      .filter((name) => (!query || matches[name]) && sides.some((side) => side.nameTotal[name]))
      .sort((a, b) => Math.abs(key(b)) - Math.abs(key(a)));
    $("top").replaceChildren(tableOf(head, names.slice(0, TABLE_ROWS).map((name) => {
      const text = view.names[name];
      const row = element("tr", "", { onclick: () => { $("search").value = text === $("search").value ? "" : text; search(); } });
      row.append(element("td", text, { title: text }), ...columns.map(([, value, format], index) => element(
        "td", format(value(name)),
        { className: format === signed && value(name) ? (value(name) > 0 ? "more" : "less") : extra(index) },
      )));
      return row;
    })));
  }

  function hover(event) {
    const { node, merged } = event.target;
    if (node === undefined) return showTip();
    showTip([merged.length ? `${merged.length} too thin to draw` : nameOf(node), ...sides.map((side, i) => {
      const both = (value) => `${amount(value)} (${percent(value, totals[i][0])})`;
      const text = merged.length
        ? `total ${both(merged.reduce((sum, child) => sum + totals[i][child], 0))}`
        : `self ${both(side.nodeSelf[node])} · total ${both(totals[i][node])}`;
      return comparing() ? `${view.sides[i]}: ${text}` : text;
    })], event);
  }

  function zoom(node) {
    focus = node;
    showTip();
    draw();
  }

  $("frames").onclick = ({ target: { node, merged } }) => {
    // Slivers of the frame that is zoomed already can get no wider, so go into the first of note.
    if (merged?.length && node === focus) zoom(merged.find((child) => holdsMatch[child]) ?? merged[0]);
    else if (node !== undefined) zoom(node);
  };
  $("frames").onmousemove = hover;
  $("frames").onmouseleave = () => showTip();
  $("graph").onscroll = draw;

  return { title: "Flame graph", open, search, redraw: () => { legend(); draw(); }, reset: () => zoom(0) };
})();
