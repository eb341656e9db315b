import { may } from './api.js';
import { fill, h, svg } from './dom.js';
import { instant, visible } from './format.js';
import { t } from './language.js';

/** @typedef {import('./dom.js').Child} Child */

const icons = {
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

/** @param {keyof typeof icons} name */
export const icon = (name) => svg('svg', { class: 'icon', viewBox: '0 0 24 24', 'aria-hidden': 'true' }, svg('path', { d: icons[name] }));

/** @param {Child} title @param {Child} [about] @param {...Child} actions */
export const heading = (title, about, ...actions) =>
  h('header.heading', null, h('div', null, h('h1', { tabindex: -1 }, title), about && h('p', null, about)), h('div.actions', null, actions));

/** @param {{title: Child, about?: Child, actions?: Child}} head @param {...Child} children */
export const card = ({ title, about, actions }, ...children) =>
  h('section.card', null, h('header', null, h('div', null, h('h2', null, title), about && h('p', null, about)), actions && h('div.actions', null, actions)), children);

/** @param {Child} label @param {Child} value @param {Child} [note] @param {string} [tone] */
export const tile = (label, value, note, tone = '') => h(`div.tile.${tone}`, null, h('span', null, label), h('b', null, value), h('small', null, note));

/** @param {Child} text @param {string} [tone] good, warn, bad or info */
export const badge = (text, tone = '') => h(`span.badge.${tone}`, null, text);

/** @param {string} tone @param {...Child} children */
export const notice = (tone, ...children) => h(`div.notice.${tone}`, { role: tone === 'bad' && 'alert' }, children);

/** @param {keyof typeof icons} picture @param {Child} title @param {Child} advice @param {...Child} more */
export const empty = (picture, title, advice, ...more) => h('div.empty', null, icon(picture), h('b', null, title), h('p', null, advice), more);

/** A caller's own text. @param {string} text */
export const code = (text) => h('code', null, h('bdi', null, visible(text.length > 300 ? `${text.slice(0, 300)}…` : text)));

/** @param {string} time */
export const time = (time) => h('time', { datetime: time, title: time }, instant(time));

/** @param {number} part @param {number} whole @param {string} [tone] */
export const bar = (part, whole, tone = 'bad') => h(`span.bar.${tone}`, { 'aria-hidden': 'true' }, h('i', { style: { width: `${Math.min(100, (100 * part) / (whole || 1))}%` } }));

/** @param {[Child, Child][]} pairs of which those with no value are left out */
export const facts = (pairs) => h('dl.facts', null, pairs.filter(([, value]) => value).map(([name, value]) => h('div', null, h('dt', null, name), h('dd', null, value))));

/** A table with many columns becomes a list on a narrow screen.
 * @template T @param {T[]} rows @param {[string, (row: T) => Child, string?][]} columns each a title, a cell and any class */
export const table = (rows, columns) =>
  h('div.scroll', null, h(columns.length > 4 ? 'table.stacks' : 'table', null,
    h('thead', null, h('tr', null, columns.map(([title, , kind = '']) => h(`${title ? 'th' : 'td'}.${kind}`, { scope: title && 'col' || null }, title)))),
    h('tbody', null, rows.map((row) => h('tr', null, columns.map(([title, cell, kind = '']) => {
      const content = h('div', null, cell(row));
      return h(`td.${kind}`, { 'data-title': title }, content.hasChildNodes() && content);
    }))))));

/** A button that the caller's role does not allow stays in sight, and says why.
 * @param {Child} label @param {() => void} act @param {{role?: string, kind?: string, unless?: string | false}} [options] */
export function button(label, act, { role, kind = '', unless } = {}) {
  const why = role && !may(role) ? t('This needs the role {role}.', { role }) : unless;
  return h(`button.${kind}`, { type: 'button', 'aria-disabled': why ? 'true' : null, title: why || null, onclick: () => (why ? toast(why) : act()) }, label);
}

/** @param {Child} label @param {HTMLElement} input @param {Child} [hint] */
export const field = (label, input, hint) => h('label.field', null, h('span', null, label), input, hint && h('small', null, hint));

/** @param {Record<string, any>} properties @param {[string | number, string][]} options @param {string | number} [chosen] */
export const select = (properties, options, chosen) =>
  h('select', properties, options.map(([value, label]) => h('option', { value, selected: String(value) === String(chosen) }, label)));

/** @param {string} label @param {[string, string][]} options @param {string} chosen @param {(value: string) => void} choose */
export function choices(label, options, chosen, choose) {
  const group = h('div.choices', { role: 'group', 'aria-label': label }, options.map(([value, text]) =>
    h('button', {
      type: 'button', 'aria-pressed': String(value === chosen),
      onclick: (event) => {
        for (const other of group.children) other.setAttribute('aria-pressed', String(other === event.currentTarget));
        choose(value);
      },
    }, text)));
  return group;
}

/** @param {string} text @param {string} [tone] */
export function toast(text, tone = '') {
  const item = h(`div.toast.${tone}`, { onclick: () => item.remove() }, text);
  document.getElementById('toasts').append(item);
  setTimeout(() => item.remove(), tone === 'warn' ? 15_000 : 4000);
}

/** @param {Error} error */
export const failure = (error) => notice('bad', error.message);

/** Keeps an element up to date until the page is left, and shows the last good answer through a failure.
 * @template T @param {AbortSignal} signal @param {() => Promise<T>} load @param {(data: T) => Child} draw @param {number} [every] milliseconds, or 0 for once
 * @returns {HTMLElement & {refresh: () => Promise<void>}} */
export function live(signal, load, draw, every = 3000) {
  const trouble = h('div.stack');
  const content = h('div.stack', null, h('div.loading', { role: 'progressbar', 'aria-label': t('Loading') }));
  let shown, timer;
  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    clearTimeout(timer);
    try {
      const data = await load();
      if (turn !== latest || signal.aborted) return;
      const selection = getSelection();
      const isCopying = !selection.isCollapsed && content.contains(selection.anchorNode);
      if (JSON.stringify(data) !== shown && !isCopying) {
        fill(content, draw(data));
        shown = JSON.stringify(data);
      }
      fill(trouble);
    } catch (error) {
      if (turn !== latest) return;
      if (shown === undefined) fill(content);
      fill(trouble, notice('bad', error.message, shown && ` ${t('What is below may be out of date.')}`));
    }
    if (every) timer = setTimeout(tick, every);
  }
  function tick() {
    if (signal.aborted) return;
    if (document.hidden) timer = setTimeout(tick, 500);
    else refresh();
  }
  refresh();
  return Object.assign(h('div.stack', null, trouble, content), { refresh });
}
