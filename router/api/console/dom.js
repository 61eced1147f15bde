// Builds elements. A string only ever becomes a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

/** `el("p.hint", {title: "…"}, "text", child)`. Absent attributes and children are skipped. */
export function el(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return furnish(node, attributes, children);
}

export function svg(tag, attributes, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function furnish(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined) continue;
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

export const hint = (text) => el("p.hint", {}, text);
export const facts = (...parts) => hint(parts.filter(Boolean).join(" · "));
export const problem = (text) => el("p.problem", { role: "alert" }, text);

const FIGURE = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
export const figure = (value) => FIGURE.format(value);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => (share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`);
export const duration = (seconds) =>
  seconds < 1 ? `${figure(1000 * seconds)} ms` : `${figure(seconds)} s`;
