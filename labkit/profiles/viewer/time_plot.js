// The canvas that the timeline and the memory view share: its axis of time, and moving along it.
const AXIS_PX = 20;
const plot = (() => {
  const LEAST_US = 0.01, TICK_PX = 110, DRAG_PX = 4, KEY_ZOOM = 1.5, KEY_PAN = 0.2;
  const canvas = $("canvas"), pen = canvas.getContext("2d");
  // A painter has `heightPx`, `paint(pen, scrolledPx)`, and `at(x, y)`, which gives the tip's
  // `lines` and perhaps a `range` of time.
  let painter, whole, from, to, drag, isDue = false;

  const x = (us) => ((us - from) / (to - from)) * canvas.clientWidth;
  const us = (px) => from + (px / canvas.clientWidth) * (to - from);
  const isZoomed = () => from > whole[0] || to < whole[1];

  function move(start, length) {
    length = Math.max(length, LEAST_US, whole[1] * 1e-12); // a float has no more digits
    if (length >= whole[1] - whole[0]) [from, to] = whole;
    else {
      from = Math.max(whole[0], Math.min(start, whole[1] - length));
      to = from + length;
    }
    showTip();
    redraw();
  }

  function zoom(factor, px = canvas.clientWidth / 2) {
    move(us(px) - (us(px) - from) / factor, (to - from) / factor);
  }

  const pan = (px) => move(us(px), to - from);
  const frame = (start, end) => move(start - (end - start) / 4, (end - start) * 1.5);

  // At most once for each frame of the screen, however many events came.
  function redraw() {
    if (!isDue) requestAnimationFrame(() => { isDue = false; draw(); });
    isDue = true;
  }

  function draw() {
    if ($("plot").hidden) return;
    $("below").style.height = `${Math.max(0, painter.heightPx - canvas.clientHeight)}px`;
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "11px system-ui, sans-serif";
    pen.textBaseline = "middle";
    const rough = ((to - from) * TICK_PX) / width, power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
    const first = Math.ceil(from / step);
    const ticks = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, i) => (first + i) * step);
    pen.fillStyle = themed("rule");
    for (const tick of ticks) pen.fillRect(Math.round(x(tick)), 0, 1, height);
    painter.paint(pen, $("plot").scrollTop);
    pen.fillStyle = themed("page");
    pen.fillRect(0, 0, width, AXIS_PX);
    pen.fillStyle = themed("soft");
    for (const tick of ticks) {
      const text = exact(tick, step);
      pen.fillRect(Math.round(x(tick)), 5, 1, AXIS_PX - 5);
      if (x(tick) + pen.measureText(text).width < width - 4) pen.fillText(text, x(tick) + 4, AXIS_PX / 2);
    }
    canvas.ariaLabel = `From ${exact(from)} to ${exact(to)}`;
    $("reset").disabled = !isZoomed();
  }

  // With the digits that tell it from its neighbours at this zoom.
  function exact(value, step = (to - from) / 1000) {
    const [scale, suffix] = SCALES.us.find(([least]) => to >= least) ?? SCALES.us.at(-1);
    const digits = Math.max(0, Math.min(12, Math.ceil(-Math.log10(step / scale) - 1e-9)));
    return (value / scale).toFixed(digits) + suffix;
  }

  const under = ({ offsetX, offsetY }) => (
    offsetY < AXIS_PX ? undefined : painter.at(offsetX, offsetY + $("plot").scrollTop)
  );
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    drag = { x: event.clientX, y: event.clientY, moved: false };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!drag) return showTip(under(event)?.lines, event);
    const [dx, dy] = [drag.x - event.clientX, drag.y - event.clientY];
    if (!drag.moved && Math.hypot(dx, dy) < DRAG_PX) return;
    drag = { x: event.clientX, y: event.clientY, moved: true };
    $("plot").scrollTop += dy;
    pan(dx);
  };
  canvas.onpointerup = (event) => {
    const found = drag && !drag.moved && under(event);
    drag = undefined;
    if (found?.range) frame(...found.range);
    if (found && event.pointerType === "touch") showTip(found.lines, event); // a finger cannot hover
  };
  canvas.onpointercancel = () => { drag = undefined; };
  canvas.onpointerleave = ({ pointerType }) => pointerType === "touch" || showTip();
  canvas.addEventListener("wheel", (event) => {
    const unitPx = event.deltaMode ? ROW_PX : 1, dx = event.deltaX * unitPx, dy = event.deltaY * unitPx;
    // A scroll that began elsewhere goes on, and so does one that has nothing to zoom out of.
    const scrolls = !isZoomed() && !event.ctrlKey && (dy > 0 || $("plot").scrollTop > 0);
    if (!event.cancelable || scrolls) return;
    event.preventDefault();
    if (event.shiftKey || Math.abs(dx) > Math.abs(dy)) pan(dx || dy);
    else zoom(Math.exp(-dy / 300), event.offsetX);
  }, { passive: false });
  const KEYS = [
    [["w", "+", "="], () => zoom(KEY_ZOOM)],
    [["s", "-"], () => zoom(1 / KEY_ZOOM)],
    [["a", "arrowleft"], () => pan(-KEY_PAN * canvas.clientWidth)],
    [["d", "arrowright"], () => pan(KEY_PAN * canvas.clientWidth)],
  ];
  document.addEventListener("keydown", (event) => {
    const isOthers = event.ctrlKey || event.metaKey || event.altKey || event.target === $("search");
    const [, act] = KEYS.find(([keys]) => keys.includes(event.key.toLowerCase())) ?? [];
    if ($("plot").hidden || isOthers || !act) return;
    event.preventDefault();
    act();
  });
  $("plot").onscroll = redraw;

  return {
    x, us, exact, frame, redraw,
    help: "The wheel, or W and S, zoom. Drag, or press A and D, to move.",
    reset: () => move(whole[0], Infinity),
    // The zoom is kept while the times are the same, as between a timeline and its memory.
    open(chosen, startUs, durationUs) {
      const range = [startUs, startUs + Math.max(durationUs, LEAST_US)];
      if (String(range) !== String(whole)) [from, to] = whole = range;
      painter = chosen;
      $("plot").scrollTop = 0;
      redraw();
    },
  };
})();
