// Builds elements from the daemon's tree of [tag, attributes, children]. A tree can also come from an imported
// file, so nothing is trusted: a tag or an attribute that is not listed here is dropped.

import { copyButton, element } from "./dom.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const MOST_DEPTH = 80;
const LINK = /^(https?:\/\/|mailto:)/i;
const PLAIN_TAGS = new Set("p ul li blockquote strong em s code br hr tr".split(" "));
const MATH_TAGS = new Set(
  "math mrow mi mn mo mtext mspace mfrac msqrt mroot msub msup msubsup munder mover munderover mtable mtr mtd mstyle mphantom".split(" "),
);
const MATH_ATTRIBUTES = "display displaystyle mathvariant stretchy fence form accent linethickness".split(" ");
const MATH_SPACE = /^[0-2](\.\d+)?em$/;

function build(node, depth) {
  if (typeof node === "string") return node;
  if (!Array.isArray(node) || !Array.isArray(node[2]) || depth > MOST_DEPTH) return "";
  const [tag, given, children] = node;
  const attribute = (name) => (["string", "number"].includes(typeof given?.[name]) ? String(given[name]) : "");
  const { outer, inner = outer } = frame(tag, attribute);
  if (tag === "table") inner.before(element("thead", {}, build(given?.head, depth + 1)));
  for (const child of children) inner.append(build(child, depth + 1));
  return outer;
}

/** Create the `outer` element for a tag, and the `inner` one that takes its children, if that is another. */
function frame(tag, attribute) {
  if (PLAIN_TAGS.has(tag)) return { outer: element(tag) };
  if (MATH_TAGS.has(tag) || tag === "menclose") return { outer: mathElement(tag, attribute) };
  switch (tag) {
    case "h1": case "h2": case "h3": case "h4": case "h5": case "h6":
      // Demote it below the page's own headings, which screen readers use to move between messages.
      return { outer: element(`h${Math.min(Number(tag[1]) + 2, 6)}`) };
    case "ol":
      return { outer: element("ol", { start: Number(attribute("start") || 1) }) };
    case "th": case "td":
      return { outer: element(tag, { className: ["center", "right"].find((side) => side === attribute("align")) ?? "" }) };
    case "a": {
      const href = attribute("href");
      if (!LINK.test(href)) break;
      return { outer: element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }) };
    }
    case "table": {
      const inner = element("tbody");
      const properties = { className: "table", role: "group", "aria-label": "Table", tabIndex: 0 };
      return { inner, outer: element("div", properties, element("table", {}, inner)) };
    }
    case "pre": {
      const inner = element("code");
      const copier = copyButton("Copy the code", () => inner.textContent.replace(/\n$/, ""));
      const caption = element("div", { className: "caption" }, element("span", {}, attribute("language")), copier);
      const listing = element("pre", { role: "group", "aria-label": "Code", tabIndex: 0 }, inner);
      return { inner, outer: element("div", { className: "listing" }, caption, listing) };
    }
  }
  return { outer: element("span") };
}

function mathElement(tag, attribute) {
  const made = document.createElementNS(MATHML, tag === "menclose" ? "mrow" : tag); // Chromium lacks menclose
  if (attribute("notation") === "box") made.classList.add("boxed");
  if (MATH_SPACE.test(attribute("width"))) made.setAttribute("width", attribute("width"));
  for (const name of MATH_ATTRIBUTES.filter(attribute)) made.setAttribute(name, attribute(name));
  return made;
}

function replaceFrom(parent, kept, nodes) {
  while (parent.childNodes[kept]) parent.lastChild.remove();
  for (const node of nodes) {
    const built = build(node, 0);
    // Let each block of a reply choose its text direction, except code, which is always left to right.
    if (built instanceof HTMLElement && parent.matches(".markdown") && !built.matches(".listing")) built.dir = "auto";
    parent.append(built);
  }
}

export function showBlocks(container, blocks) {
  replaceFrom(container, 0, blocks);
}

/** Apply a patch from the daemon. Kept nodes are not touched, so their selection and scroll position survive. */
export function showPatch(container, { kept_blocks, kept_parts, blocks }) {
  if (!kept_parts) return replaceFrom(container, kept_blocks, blocks);
  const [first, ...others] = blocks;
  const open = container.childNodes[kept_blocks];
  const parts = open.matches("div") ? open.querySelector("tbody, pre > code") : open;
  replaceFrom(parts, kept_parts, first?.[2] ?? []);
  replaceFrom(container, kept_blocks + 1, others);
}
