// Host threads and GPU streams. Boxes thinner than a sliver are summed for each pixel, so that a
// frame's cost in drawing depends on the canvas's width and not on the number of boxes.
const timeline = (() => {
  const HEAD_PX = 22, CHAR_PX = 6, FAINTEST = 0.3;
  // What a narrow box can do without.
  const PREFIXES = /^(idle |nn\.Module: |aten::|autograd::engine::evaluate_function: |void (at::native::)?)/;
  let data, lanes, matches;

  function decode([steps, widths, labels, counts, covered]) {
    const starts = new Float64Array(steps.length), ends = starts.slice(), reached = starts.slice();
    let ns = 0;
    steps.forEach((step, i) => {
      starts[i] = (ns += step) / 1000;
      ends[i] = (ns + widths[i]) / 1000;
      reached[i] = Math.max(ends[i], reached[i - 1] ?? 0); // boxes may overlap
    });
    return { starts, ends, reached, labels, counts, covered };
  }

  function firstAfter({ reached }, us) {
    let low = 0, high = reached.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (reached[middle] > us) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  // The time in which a stream ran nothing, before its box `i`.
  const gapBefore = (row, i) => [
    row.reached[i - 1] ?? data.start_us, row.starts[i] ?? data.start_us + data.duration_us,
  ];

  function stripeTile() {
    const tile = element("canvas", "", { width: 6, height: 6 }), pen = tile.getContext("2d");
    pen.fillStyle = themed("page");
    pen.fillRect(0, 0, 6, 6);
    pen.fillStyle = themed("idle");
    for (let i = 0; i < 6; i++) pen.fillRect(i, 5 - i, 1, 1);
    return tile;
  }

  function paint(pen, scrolledPx) {
    const { clientWidth: width, clientHeight: height } = pen.canvas;
    const colours = Object.fromEntries(
      ["text", "plain", "dim", "match", "rule", "on-thread", "on-stream", "found"].map((name) => [name, themed(name)]),
    );
    const from = plot.us(0), to = plot.us(width), scale = width / (to - from);
    const stripes = pen.createPattern(stripeTile(), "repeat");

    function box(start, end, top, colour, text) {
      const left = Math.max(plot.x(start), 0), wide = Math.min(plot.x(end), width) - left;
      if (wide <= 0) return;
      pen.fillStyle = colour;
      pen.fillRect(left, top, wide > 2 * SLIVER_PX ? wide - 1 : wide, ROW_PX - 1);
      if (wide < LABEL_PX) return;
      if (text.length * CHAR_PX > wide - 14) text = text.replace(PREFIXES, "");
      let shown = text.slice(0, wide / CHAR_PX + 20);
      while (shown && pen.measureText(shown).width > wide - 14) shown = shown.slice(0, shown.length * 0.9);
      pen.fillStyle = colours.text;
      pen.fillText(shown === text ? text : `${shown}…`, left + 3, top + ROW_PX / 2);
    }

    const idle = ([start, end], top) => box(start, end, top, stripes, `idle ${time(end - start)}`);

    function paintRow(row, top, isStream) {
      const cover = new Float32Array(width), matched = new Uint8Array(width);
      let i = firstAfter(row, from);
      for (; ; i++) {
        if (isStream) {
          const gap = gapBefore(row, i);
          if ((gap[1] - gap[0]) * scale >= SLIVER_PX) idle(gap, top);
        }
        if (!(row.starts[i] < to)) break;
        const label = row.labels[i], wide = (row.ends[i] - row.starts[i]) * scale;
        if (wide < SLIVER_PX) {
          const left = (row.starts[i] - from) * scale, right = left + wide;
          for (let px = Math.max(0, Math.floor(left)); px < right; px++) {
            cover[px] += ((Math.min(right, px + 1) - Math.max(left, px)) * row.covered[i]) / 100;
            if (matches?.[label]) matched[px] = 1;
          }
          continue;
        }
        const [name] = data.labels[label], isMerged = row.counts[i] > 1;
        const own = isMerged ? colours.plain : nameColour(name, isStream);
        const colour = !matches ? own : matches[label] ? colours.match : colours.dim;
        const text = isMerged ? `${row.counts[i]} merged, ${row.covered[i]}% busy` : name;
        box(row.starts[i], row.ends[i], top, colour, text);
      }
      const usual = matches ? colours.plain : colours[isStream ? "on-stream" : "on-thread"];
      cover.forEach((share, px) => {
        if (!share) return;
        pen.fillStyle = matched[px] ? colours.found : usual;
        pen.globalAlpha = matched[px] ? 1 : Math.min(1, FAINTEST + (1 - FAINTEST) * share);
        pen.fillRect(px, top, 1, ROW_PX - 1);
      });
      pen.globalAlpha = 1;
    }

    for (const lane of lanes) {
      const top = lane.topPx - scrolledPx;
      if (top > height || top + lane.heightPx < 0) continue;
      pen.fillStyle = colours.rule;
      pen.fillRect(0, top + 1, width, 1);
      pen.fillStyle = colours.text;
      pen.fillText(`${lane.lane} · busy ${percent(lane.busy_us, data.duration_us)}`, 0, top + HEAD_PX / 2 + 2);
      if (lane.kind === "thread") for (const gap of lane.gaps) idle(gap, top + HEAD_PX);
      lane.rows.forEach((row, depth) => {
        const rowTop = lane.rowsPx - scrolledPx + depth * ROW_PX;
        if (rowTop < height && rowTop > -ROW_PX) paintRow(row, rowTop, lane.kind === "stream");
      });
    }
  }

  function idleTip(lane, [start, end]) {
    const known = data.gaps.find((gap) => gap.lane === lane.lane && Math.abs(gap.start_us - start) < 5e-4);
    const lines = [`Idle for ${time(end - start)}`, `${lane.lane}, from ${plot.exact(start)}`];
    return { lines: [...lines, known?.host && `The host was in ${known.host}`], range: [start, end] };
  }

  function at(x, y) {
    const lane = lanes.find(({ topPx, heightPx }) => y >= topPx + HEAD_PX && y < topPx + heightPx);
    if (!lane) return;
    const us = plot.us(x), row = lane.rows[Math.floor((y - lane.rowsPx) / ROW_PX)];
    if (!row) {
      const gap = lane.gaps.find(([start, end]) => start <= us && us < end);
      return gap && idleTip(lane, gap);
    }
    // A box too thin to point at is found from beside it.
    let i = firstAfter(row, us);
    if (!(row.starts[i] <= us)) i = firstAfter(row, plot.us(x - SLIVER_PX));
    if (!(row.starts[i] <= plot.us(x + SLIVER_PX))) {
      return lane.kind === "stream" ? idleTip(lane, gapBefore(row, i)) : undefined;
    }
    const [name, about] = data.labels[row.labels[i]], range = [row.starts[i], row.ends[i]];
    const when = `${time(range[1] - range[0])} on ${lane.lane}, from ${plot.exact(range[0])}`;
    if (row.counts[i] === 1) return { lines: [name, about, when], range };
    const title = `${row.counts[i].toLocaleString("en")} spans merged`;
    return { lines: [title, `They cover ${row.covered[i]}% of ${when}`, `The longest is ${name}`], range };
  }

  function search() {
    const query = $("search").value.toLowerCase();
    matches = query ? data.labels.map(([name]) => name.toLowerCase().includes(query)) : undefined;
    let count = 0;
    if (matches) for (const lane of lanes) for (const row of lane.rows) for (const label of row.labels) count += matches[label];
    $("found").textContent = query && `${count.toLocaleString("en")} matched`;
    plot.redraw();
  }

  function scrollTo(name) {
    $("plot").scrollTop = lanes.find(({ lane }) => lane === name).topPx - AXIS_PX;
  }

  function tabulate() {
    // A GPU's gaps are what costs time. Its host is idle whenever it runs Python.
    const streams = new Set(lanes.filter(({ kind }) => kind === "stream").map(({ lane }) => lane));
    const gaps = data.gaps.filter(({ lane }) => !streams.size || streams.has(lane));
    $("top").replaceChildren(
      listing([
        ["stream or thread", (lane) => lane.lane, "name"],
        ["spans", (lane) => lane.spans.toLocaleString("en"), "extra"],
        ["busy", (lane) => time(lane.busy_us)],
        ["idle", (lane) => time(lane.idle_us)],
        ["idle %", (lane) => percent(lane.idle_us, data.duration_us)],
      ], lanes, ({ lane }) => scrollTo(lane)),
      listing([
        ["longest gaps", (gap) => gap.lane, "name"],
        ["the host was in", (gap) => gap.host, "name"],
        ["next", (gap) => gap.next || "(the end)", "name extra"],
        ["from", (gap) => time(gap.start_us), "extra"],
        ["idle", (gap) => time(gap.duration_us)],
      ], gaps, (gap) => {
        scrollTo(gap.lane);
        plot.frame(gap.start_us, gap.start_us + gap.duration_us);
      }),
    );
  }

  function open(chosen) {
    data = chosen;
    let bottomPx = AXIS_PX;
    lanes = data.lanes.map((lane, index) => {
      const gaps = data.gaps.filter((gap) => gap.lane === lane.lane)
        .map((gap) => [gap.start_us, gap.start_us + gap.duration_us]);
      // A thread's longest gaps get a row of their own, since the spans around its ops cover them.
      const topPx = bottomPx, rowsPx = topPx + HEAD_PX + (lane.kind === "thread" && gaps.length ? ROW_PX : 0);
      const rows = data.rows[index].map(decode);
      bottomPx = rowsPx + rows.length * ROW_PX + 2;
      return { ...lane, gaps, rows, topPx, rowsPx, heightPx: bottomPx - topPx };
    });
    const busy = `${time(data.busy_us)} of ${time(data.duration_us)} (${percent(data.busy_us, data.duration_us)})`;
    $("summary").textContent = `The ${data.of} is busy for ${busy}`;
    $("legend").replaceChildren(`${plot.help} Click a span or a gap to zoom to it.`, swatch("repeating-linear-gradient(135deg, var(--idle) 0 1px, var(--page) 0 3px)"), "idle");
    $("notes").textContent = data.notes.join(" ");
    tabulate();
    plot.open({ heightPx: bottomPx, paint, at }, data.start_us, data.duration_us);
    search();
  }

  return { title: "Timeline", open, search, redraw: plot.redraw, reset: plot.reset };
})();
