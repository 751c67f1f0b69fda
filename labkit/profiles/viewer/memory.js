// One device's memory over time, and the blocks that were live at its peak.
const memory = (() => {
  const TOP_PX = AXIS_PX + 22;
  // A cache from earlier work can be far larger than the peak, and would flatten the line.
  const MOST_RESERVED = 2;
  let usage, times, ceiling, chosen;

  function pointAt(us) {
    let low = 0, high = times.length - 1;
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (times[middle] <= us) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  // The most in each pixel, so that no peak is lost between two of them.
  function highest(values, width) {
    let i = pointAt(plot.us(0));
    return Float64Array.from({ length: width }, (_, px) => {
      let most = values[i];
      for (const end = plot.us(px + 1); times[i + 1] <= end;) most = Math.max(most, values[++i]);
      return most;
    });
  }

  function paint(pen) {
    const { clientWidth: width, clientHeight: height } = pen.canvas;
    const y = (bytes) => height - (bytes / (ceiling || 1)) * (height - TOP_PX);
    function fill(colour, values) {
      pen.fillStyle = themed(colour);
      values.forEach((bytes, px) => pen.fillRect(px, y(bytes), 1, height));
    }
    function label(text, left, middle) {
      const wide = pen.measureText(text).width + 6;
      left = Math.max(0, Math.min(left, width - wide));
      pen.fillStyle = themed("page");
      pen.fillRect(left, middle - 7, wide, 14);
      pen.fillStyle = themed("text");
      pen.fillText(text, left + 3, middle);
    }
    const allocated = highest(usage.allocated, width);
    if (usage.reserved) fill("reserved", highest(usage.reserved, width).map((bytes) => Math.min(bytes, ceiling)));
    fill("allocated", allocated);
    fill("held", allocated.map((bytes) => Math.min(bytes, usage.before_bytes)));
    if (chosen) {
      const left = Math.max(0, plot.x(chosen.allocated_us));
      const right = Math.min(width, plot.x(chosen.freed_us ?? usage.duration_us));
      const bottom = y(usage.allocated[pointAt(chosen.allocated_us + 5e-4)] - chosen.bytes);
      pen.fillStyle = themed("match");
      if (right > left) pen.fillRect(left, bottom, Math.max(right - left, 1), Math.min(y(chosen.bytes) - height, -2));
    }
    const step = 2 ** Math.ceil(Math.log2(Math.max(ceiling / 5, 1)));
    for (let bytes = step; bytes <= ceiling; bytes += step) {
      pen.fillStyle = themed("rule");
      pen.fillRect(0, Math.round(y(bytes)), width, 1);
      label(size(bytes), 0, y(bytes));
    }
    const peakPx = plot.x(usage.peak_us);
    if (peakPx < 0 || peakPx > width) return;
    pen.fillStyle = themed("more");
    pen.fillRect(Math.min(peakPx, width - 1), AXIS_PX, 1, height);
    label(`peak ${size(usage.peak_bytes)}`, peakPx + 2, AXIS_PX + 9);
  }

  function at(x) {
    let i = pointAt(plot.us(x));
    for (let near = i, last = pointAt(plot.us(x + 1)); near <= last; near++) {
      if (usage.allocated[near] > usage.allocated[i]) i = near;
    }
    const reserved = usage.reserved && `${size(usage.reserved[i])} reserved`;
    return { lines: [`${size(usage.allocated[i])} allocated`, reserved, `at ${plot.exact(plot.us(x))}`] };
  }

  function open(data, index = 0) {
    const devices = Object.keys(data.devices);
    choices($("weights"), devices, index, (other) => open(data, other));
    usage = data.devices[devices[index]];
    chosen = undefined;
    let ns = 0;
    times = Float64Array.from(usage.steps_ns, (step) => (ns += step) / 1000);
    const reserved = usage.reserved?.reduce((most, bytes) => Math.max(most, bytes)) ?? 0;
    const fits = reserved <= MOST_RESERVED * usage.peak_bytes;
    ceiling = Math.max(usage.peak_bytes, fits ? reserved : 0);
    const before = usage.before_bytes ? `, from ${size(usage.before_bytes)} at the start` : "";
    $("summary").textContent = `The peak is ${size(usage.peak_bytes)} at ${time(usage.peak_us)}${before}`;
    $("legend").replaceChildren(
      `${plot.help} Click a row to see that block's life.`, swatch("var(--allocated)"), "allocated",
      ...(usage.before_bytes ? [swatch("var(--held)"), "as much as was held before the profile"] : []),
      ...(reserved ? [swatch("var(--reserved)"), `reserved, up to ${size(reserved)}`] : []),
    );
    $("notes").textContent = [...data.notes, ...usage.notes].join(" ");
    $("top").replaceChildren(listing([
      ["live at the peak", (block) => block.op, "name"],
      ["in", (block) => block.module.split(" > ").reverse().join(" < "), "name"],
      ["the op's inputs", (block) => block.shapes, "name extra"],
      ["size", (block) => size(block.bytes)],
      ["of the peak", (block) => percent(block.bytes, usage.peak_bytes), "extra"],
    ], usage.at_peak, (block) => {
      chosen = block === chosen || block.allocated_us === null ? undefined : block;
      plot.redraw();
    }));
    plot.open({ heightPx: 0, paint, at }, 0, usage.duration_us);
  }

  return { title: "Memory", open, redraw: plot.redraw, reset: plot.reset };
})();
