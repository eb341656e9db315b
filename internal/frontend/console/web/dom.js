// All of the console's elements are made here. A string only ever becomes a text node, never markup.

/** @import { Child, ElementOf, Properties } from '../types/dom.js' */

/**
 * Flattens content into nodes and strings, and drops its falsy values, except the number 0.
 * @param {Child} child
 * @returns {(Node | string)[]}
 */
function toNodes(child) {
  if (Array.isArray(child)) {
    return child.flatMap(toNodes);
  }
  if (!child && child !== 0) {
    return [];
  }
  return [child instanceof Node ? child : String(child)];
}

/**
 * Gives a new element its attributes, listeners, styles and children.
 * @param {HTMLElement | SVGElement} element
 * @param {Properties | null | undefined} properties
 * @param {Child[]} children
 */
function populate(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith('on')) {
      element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    } else if (name === 'style') {
      Object.assign(element.style, value);
    } else if (value !== false && value !== null && value !== undefined) {
      element.setAttribute(name, value === true ? '' : String(value));
    }
  }
  element.append(...toNodes(children));
}

/**
 * Creates an HTML element.
 * @template {string} Selector
 * @param {Selector} selector A tag and any classes, as in 'td.number'. An empty class is ignored.
 * @param {Properties | null} [properties]
 * @param {...Child} children
 * @returns {ElementOf<Selector>}
 */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split('.').filter(Boolean);
  const element = document.createElement(tag);
  populate(element, { class: classes.join(' ') || null, ...properties }, children);
  return /** @type {ElementOf<Selector>} */ (element);
}

/**
 * Creates an SVG element.
 * @param {string} tag
 * @param {Properties | null} [properties]
 * @param {...Child} children
 * @returns {SVGElement}
 */
export function svg(tag, properties, ...children) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  populate(element, properties, children);
  return element;
}

/**
 * Returns the HTML elements under the root that match the selector, in document order.
 * @param {ParentNode} root
 * @param {string} selector
 * @returns {HTMLElement[]}
 */
export function findAll(root, selector) {
  return [...root.querySelectorAll(selector)].filter((element) => element instanceof HTMLElement);
}

/**
 * Replaces an element's children. If its nth link or button had the keyboard's focus, the new nth one gets the focus.
 * @param {Element} element
 * @param {...Child} children
 * @returns {void}
 */
export function setContent(element, ...children) {
  const focusable = 'a[href], button, summary, [tabindex="0"]';
  const focusIndex = findAll(element, focusable).findIndex((other) => other === document.activeElement);
  element.replaceChildren(...toNodes(children));
  findAll(element, focusable)[focusIndex]?.focus({ preventScroll: true });
}
