"""What a reader would find wrong with a page as Chromium has drawn it. Flame graphs are frames of
their own, and are not looked into."""

_TEXTS = """
const texts = [];
const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
while (walker.nextNode()) {
  const node = walker.currentNode, parent = node.parentElement, range = document.createRange();
  range.selectNodeContents(node);
  const boxes = [...range.getClientRects()].filter(box => box.width > 0);
  if (node.data.trim() && boxes.length && parent.checkVisibility({visibilityProperty: true}))
    texts.push({text: node.data.trim(), node, parent, boxes});
}
"""
_FAINT = """
const pixel = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
const luminance = layers => {
  for (const colour of ["#fff", ...layers]) {
    pixel.fillStyle = colour;
    pixel.fillRect(0, 0, 1, 1);
  }
  const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map(level => level / 255)
    .map(level => level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
};
const faint = texts.filter(({parent}) => !parent.closest(":disabled")).flatMap(({text, parent}) => {
  const behind = [], style = getComputedStyle(parent);
  for (let at = parent; at; at = at.parentElement)
    behind.unshift(getComputedStyle(at).backgroundColor);
  const ink = parent instanceof SVGElement ? style.fill : style.color;
  const ends = [luminance(behind), luminance([...behind, ink])];
  const ratio = Math.max(...ends) / Math.min(...ends);
  return ratio < 4.5 ? [`${ratio.toFixed(1)}:1 ${ink} ${text.slice(0, 40)}`] : [];
});
"""
_CRAMPED = """
const scrolls = element => element !== root && (
  ["auto", "scroll"].includes(getComputedStyle(element).overflowX)
    && !element.matches(".widget-box, .jupyter-widgets:not(.widget-output)")
  || scrolls(element.parentElement));
const edge = Math.min(root.getBoundingClientRect().right, innerWidth) + 1;
const words = /(?<![a-z])[a-z]{2,12}(?![a-z])/gi;
const splits = node => [...node.data.matchAll(words)].some(word => {
  const range = document.createRange();
  range.setStart(node, word.index);
  range.setEnd(node, word.index + word[0].length);
  return new Set([...range.getClientRects()].map(box => Math.round(box.top))).size > 1;
});
const cramped = texts.filter(({parent}) => !(parent instanceof SVGElement)).flatMap(
  ({text, node, parent, boxes}) =>
    splits(node) ? [`a word is split: ${text.slice(0, 40)}`]
    : boxes.some(box => box.right > edge) && !scrolls(parent) ? [`cut off: ${text.slice(0, 40)}`]
    : []);
"""


def faint_texts(locator):
    """Those with a contrast below 4.5:1."""
    return _found(locator, _FAINT, "faint")


def cramped_texts(locator):
    """Those that break inside a word, or pass the edge with no box of their own to scroll in."""
    return _found(locator, _CRAMPED, "cramped")


def _found(locator, script, name):
    count, found = locator.evaluate(
        f"root => {{ {_TEXTS} {script} return [texts.length, {name}] }}"
    )
    assert count, "it shows no text"
    return sorted(set(found))
