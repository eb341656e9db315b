// All of the console's elements are made here, and a text only ever becomes a text node.

/** @typedef {Node | string | number | boolean | null | undefined | Child[]} Child */

/** @param {Child[]} children @returns {(Node | string)[]} */
const nodes = (children) => children.flat(Infinity).filter((child) => child || child === 0).map((child) => (child instanceof Node ? child : String(child)));

/** @template {Element} T @param {T} element @param {Record<string, any> | null} properties @param {Child[]} children @returns {T} */
function build(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith('on')) element.addEventListener(name.slice(2), value);
    else if (name === 'style') Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? '' : value);
  }
  element.append(...nodes(children));
  return element;
}

/** An element, from a tag and any classes, as in 'td.number'.
 * @param {string} selector @param {Record<string, any> | null} [properties] @param {...Child} children @returns {HTMLElement} */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split('.').filter(Boolean);
  return build(document.createElement(tag), { class: classes.join(' ') || null, ...properties }, children);
}

/** @param {string} tag @param {Record<string, any> | null} [properties] @param {...Child} children @returns {SVGElement} */
export const svg = (tag, properties, ...children) => build(document.createElementNS('http://www.w3.org/2000/svg', tag), properties, children);

/** Replaces what is in an element, and leaves the keyboard's focus in the same place.
 * @param {Element} element @param {...Child} children */
export function fill(element, ...children) {
  const stops = () => [...element.querySelectorAll('a[href], button, summary, [tabindex="0"]')];
  const focused = stops().indexOf(document.activeElement);
  element.replaceChildren(...nodes(children));
  stops()[focused]?.focus({ preventScroll: true });
}
