// The small components that pages are built from. parts.css and style.css have their styles.

import { hasRole } from './api.js';
import { h, svg } from './dom.js';
import { escapeInvisible, formatPercent, formatTime } from './format.js';
import { t } from './language.js';

/** @import { Role } from '../types/api.js' */
/** @import { Child } from '../types/dom.js' */

/** @typedef {'' | 'good' | 'warn' | 'bad' | 'info' | 'accent' | 'amber'} Tone A colour's CSS class. '' is neutral. */

/** @typedef {keyof typeof iconPaths} IconName */

/**
 * A table's column: its title, the function that renders a row's cell, and any CSS class for its cells.
 * @template Row
 * @typedef {[title: string, cell: (row: Row) => Child, className?: string]} Column
 */

/**
 * @typedef {object} ButtonOptions
 * @property {Role} [role] The lowest role that may use the button.
 * @property {string} [classes] CSS classes with dots between, as in 'small.danger'.
 * @property {string | false} [disabledReason] If it is a text, the button is disabled, and the text says why.
 */

const maxCodeLength = 300;

const iconPaths = {
  overview: 'M3 12h4l3-7 4 14 3-7h4',
  explain: 'M11 4a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM16 16l5 5',
  policy: 'M4 7h9m4 0h3M4 17h3m4 0h9M15 5v4M9 15v4',
  report: 'M5 20V11M12 20V4M19 20v-6',
  exemptions: 'M4 7h16v3a2 2 0 0 0 0 4v3H4v-3a2 2 0 0 0 0-4zM14 7v10',
  nodes: 'M4 4h16v6H4zM4 14h16v6H4zM8 7h.1M8 17h.1',
  gateway: 'M3 12h7l4-6h7M10 12l4 6h7M18 3l3 3-3 3M18 15l3 3-3 3',
  audit: 'M6 3h12v18H6zM9 8h6M9 12h6M9 16h3',
  check: 'M5 13l4 4 10-10',
};

/**
 * Creates a decorative icon, which screen readers skip.
 * @param {IconName} name
 * @returns {SVGElement}
 */
export function icon(name) {
  return svg(
    'svg',
    { class: 'icon', viewBox: '0 0 24 24', 'aria-hidden': 'true' },
    svg('path', { d: iconPaths[name] }),
  );
}

/**
 * Creates Weir's logo, with its name.
 * @returns {HTMLElement}
 */
export function logo() {
  return h('span.brand', null, h('img', { src: 'console/icon.svg', alt: '', width: 28, height: 28 }), 'Weir');
}

/**
 * Creates a page's heading. Its h1 can take the focus, which main.js gives it after a navigation.
 * @param {Child} title
 * @param {Child} [description]
 * @param {...Child} actions Controls to put beside the title.
 * @returns {HTMLElement}
 */
export function heading(title, description, ...actions) {
  const text = h('div', null, h('h1', { tabindex: -1 }, title), description && h('p', null, description));
  return h('header.heading', null, text, h('div.actions', null, actions));
}

/**
 * Creates a framed section of a page.
 * @param {{title: Child, description?: Child, actions?: Child}} header The actions are controls beside the title.
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function card({ title, description, actions }, ...children) {
  const text = h('div', null, h('h2', null, title), description && h('p', null, description));
  const header = h('header', null, text, actions && h('div.actions', null, actions));
  return h('section.card', null, header, children);
}

/**
 * Creates a box that shows one figure in large type.
 * @param {Child} label
 * @param {Child} value
 * @param {Child} [note] Small text under the figure.
 * @param {Tone} [tone]
 * @returns {HTMLElement}
 */
export function tile(label, value, note, tone = '') {
  return h(`div.tile.${tone}`, null, h('span', null, label), h('b', null, value), h('small', null, note));
}

/**
 * Creates a small coloured label, as for a state.
 * @param {Child} text
 * @param {Tone} [tone]
 * @returns {HTMLElement}
 */
export function badge(text, tone = '') {
  return h(`span.badge.${tone}`, null, text);
}

/**
 * Creates a banner with a message. Screen readers announce it at once if its tone is 'bad'.
 * @param {Tone} tone
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function notice(tone, ...children) {
  return h(`div.notice.${tone}`, { role: tone === 'bad' && 'alert' }, children);
}

/**
 * Returns the message of something that was thrown.
 * @param {unknown} error
 * @returns {string}
 */
export function errorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}

/**
 * Creates a red banner with the message of something that was thrown.
 * @param {unknown} error
 * @returns {HTMLElement}
 */
export function errorNotice(error) {
  return notice('bad', errorMessage(error));
}

/**
 * Creates the placeholder for a list that has nothing in it.
 * @param {IconName} iconName
 * @param {Child} title
 * @param {Child} advice What the user can do about it.
 * @param {...Child} children Anything more, such as a button or a command.
 * @returns {HTMLElement}
 */
export function emptyState(iconName, title, advice, ...children) {
  return h('div.empty', null, icon(iconName), h('b', null, title), h('p', null, advice), children);
}

/**
 * Creates a card that holds only an `emptyState`, with the same parameters.
 * @param {IconName} iconName
 * @param {Child} title
 * @param {Child} advice
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function emptyCard(iconName, title, advice, ...children) {
  return h('section.card', null, emptyState(iconName, title, advice, children));
}

/**
 * Shows untrusted text, such as a key, as code. The text is cut off after 300 characters, its invisible characters are
 * escaped, and its writing direction cannot affect the text around it.
 * @param {string} text
 * @returns {HTMLElement}
 */
export function code(text) {
  const shortened = text.length > maxCodeLength ? `${text.slice(0, maxCodeLength)}…` : text;
  return h('code', null, h('bdi', null, escapeInvisible(shortened)));
}

/**
 * Shows a time in the browser's time zone, with the exact time as its tooltip.
 * @param {string} time In RFC 3339.
 * @returns {HTMLElement}
 */
export function timestamp(time) {
  return h('time', { datetime: time, title: time }, formatTime(time));
}

/**
 * Creates a bar that is filled to part / whole, and at most to its end. Screen readers skip it.
 * @param {number} part
 * @param {number} whole
 * @param {Tone} [tone]
 * @returns {HTMLElement}
 */
export function bar(part, whole, tone = 'bad') {
  const percent = Math.min(100, (100 * part) / (whole || 1));
  return h(`span.bar.${tone}`, { 'aria-hidden': 'true' }, h('i', { style: { width: `${percent}%` } }));
}

/**
 * Shows part / whole as a bar with the percentage beside it.
 * @param {number} part
 * @param {number} whole
 * @param {Tone} tone
 * @returns {HTMLElement}
 */
export function gauge(part, whole, tone) {
  return h('span.gauge', null, bar(part, whole, tone), formatPercent(part, whole));
}

/**
 * Creates a list of names and values. It leaves out each pair whose value is falsy.
 * @param {[name: Child, value: Child][]} pairs
 * @returns {HTMLElement}
 */
export function factList(pairs) {
  const items = pairs
    .filter(([, value]) => value)
    .map(([name, value]) => h('div', null, h('dt', null, name), h('dd', null, value)));
  return h('dl.facts', null, items);
}

/**
 * Creates a table. On a narrow screen, a table with more than four columns becomes a list.
 * @template Row
 * @param {Row[]} rows
 * @param {Column<Row>[]} columns
 * @returns {HTMLElement}
 */
export function table(rows, columns) {
  const headerCells = columns.map(([title, , className = '']) =>
    title ? h(`th.${className}`, { scope: 'col' }, title) : h(`td.${className}`),
  );
  const bodyRows = rows.map((row) => {
    const cells = columns.map(([title, cell, className = '']) => {
      const content = h('div', null, cell(row));
      return h(`td.${className}`, { 'data-title': title }, content.hasChildNodes() && content);
    });
    return h('tr', null, cells);
  });
  const head = h('thead', null, h('tr', null, headerCells));
  const body = h('tbody', null, bodyRows);
  return h('div.scroll', null, h(columns.length > 4 ? 'table.stacks' : 'table', null, head, body));
}

/**
 * Creates a button. If the caller lacks the role, or there is a `disabledReason`, the button stays visible and
 * focusable, and a click shows the reason in a toast.
 * @param {Child} label
 * @param {() => void} onClick
 * @param {ButtonOptions} [options]
 * @returns {HTMLElement}
 */
export function button(label, onClick, { role, classes = '', disabledReason } = {}) {
  const reason = role && !hasRole(role) ? t('This needs the role {role}.', { role }) : disabledReason;
  if (reason) {
    const onclick = () => toast(reason);
    return h(`button.${classes}`, { type: 'button', 'aria-disabled': 'true', title: reason, onclick }, label);
  }
  return h(`button.${classes}`, { type: 'button', onclick: () => onClick() }, label);
}

/**
 * Shows a message over the page until it is clicked, or for 4 seconds. A warning stays for 15 seconds.
 * @param {string} text
 * @param {Tone} [tone]
 * @returns {void}
 */
export function toast(text, tone = '') {
  const item = h(`div.toast.${tone}`, null, text);
  item.addEventListener('click', () => item.remove());
  document.getElementById('toasts')?.append(item);
  setTimeout(() => item.remove(), tone === 'warn' ? 15_000 : 4000);
}
