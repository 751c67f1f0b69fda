// The tabs, the choice of view within a tab, and the theme.
(() => {
  const MODES = { weights: flame, timeline, memory }; // by the key that a profile has for each
  const views = JSON.parse($("data").textContent);
  let wanted, mode, turn = 0;

  async function unpack(text) {
    const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
  }

  async function show(index) {
    const view = views[index], keys = Object.keys(MODES).filter((key) => key in view);
    const key = keys.includes(wanted) ? wanted : keys[0], mine = ++turn;
    if (typeof view[key] === "string") view[key] = await unpack(view[key]);
    if (mine !== turn) return; // something else was clicked meanwhile
    mode = MODES[key];
    if (views.length > 1) choices($("tabs"), views.map((each) => each.sides.join(" → ")), index, show);
    choices($("modes"), keys.length > 1 ? keys.map((each) => MODES[each].title) : [], keys.indexOf(key), (i) => {
      wanted = keys[i];
      show(index);
    });
    $("warnings").textContent = view.warnings.map((text) => `⚠ ${text}`).join(" ");
    for (const id of ["weights", "found", "notes", "frames"]) $(id).replaceChildren();
    $("graph").hidden = mode !== flame;
    $("plot").hidden = mode === flame;
    $("search").hidden = !mode.search;
    showTip();
    mode.open(mode === flame ? view : view[key]);
  }

  function setTheme(dark) {
    document.documentElement.classList.toggle("dark", dark);
    mode?.redraw();
  }

  if (parent === window) {
    const preference = matchMedia("(prefers-color-scheme: dark)");
    preference.onchange = () => setTheme(preference.matches);
    setTheme(preference.matches);
  } else {
    addEventListener("message", ({ source, data }) => {
      if (source === parent && typeof data?.dark === "boolean") setTheme(data.dark);
    });
  }
  $("reset").onclick = () => mode?.reset();
  $("search").oninput = () => mode?.search();
  document.addEventListener("keydown", ({ key }) => key === "Escape" && mode?.reset());
  show(0);
  // Also when a folded section of a report opens: until then nothing has a width.
  let drawnPx = $("graph").clientWidth;
  new ResizeObserver(() => {
    if (drawnPx === $("graph").clientWidth) return;
    drawnPx = $("graph").clientWidth;
    requestAnimationFrame(() => mode?.redraw());
  }).observe($("graph"));
  new ResizeObserver(plot.redraw).observe($("canvas"));
})();
