// The frame's load handler, which runs in the notebook. The sandbox cannot see the theme, so it is
// told whether the text around it is light, now and whenever the theme changes.
const send = () => {
  if (!this.isConnected) return this.themeWatcher.disconnect();
  const [red, green, blue] = getComputedStyle(this).color.match(/[\d.]+/g).map(Number);
  const light = document.body.dataset.jpThemeLight;
  const dark = light ? light === "false" : red + green + blue > 3 * 128;
  this.style.colorScheme = dark ? "dark" : "light";
  this.contentWindow.postMessage({ dark }, "*");
};
this.themeWatcher?.disconnect();
this.themeWatcher = new MutationObserver(send);
this.themeWatcher.observe(document.body, { attributes: true });
// A report follows the system, which changes no attribute.
this.systemTheme ??= matchMedia("(prefers-color-scheme: dark)");
this.systemTheme.onchange = send;
send();
