import { h } from './dom.js';
import { t } from './language.js';
import { badge, code } from './ui.js';

/** @typedef {{sign: ' ' | '-' | '+', text: string, old?: number, next?: number}} Line */

// Beyond this many pairs of lines, what lies between the first and last difference shows as replaced whole.
const mostPairs = 4_000_000;
const context = 3;
const mostShown = 2000;

/** A longest common subsequence of lines. @param {string} before @param {string} after @returns {Line[]} */
export function compare(before, after) {
  const [a, b] = [before, after].map((text) => (text ? text.replace(/\r?\n$/, '').split(/\r?\n/) : []));
  let head = 0;
  let tail = 0;
  while (head < Math.min(a.length, b.length) && a[head] === b[head]) head++;
  while (head + tail < Math.min(a.length, b.length) && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  const [endA, endB] = [a.length - tail, b.length - tail];
  const columns = endB - head + 1;
  const common = new Uint32Array((endA - head + 1) * columns <= mostPairs ? (endA - head + 1) * columns : 0);
  const cell = (i, j) => (i - head) * columns + j - head;
  for (let i = endA - 1; i >= head && common.length; i--) {
    for (let j = endB - 1; j >= head; j--) common[cell(i, j)] = a[i] === b[j] ? common[cell(i + 1, j + 1)] + 1 : Math.max(common[cell(i + 1, j)], common[cell(i, j + 1)]);
  }
  const lines = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (i < head || (i >= endA && j >= endB) || (i < endA && j < endB && a[i] === b[j])) lines.push({ sign: ' ', text: a[i], old: ++i, next: ++j });
    else if (i < endA && (j >= endB || !(common[cell(i + 1, j)] < common[cell(i, j + 1)]))) lines.push({ sign: '-', text: a[i], old: ++i });
    else lines.push({ sign: '+', text: b[j], next: ++j });
  }
  return lines;
}

/** @param {string} before @param {string} after */
export function textDiff(before, after) {
  const lines = compare(before, after);
  const isNear = (i) => lines.slice(Math.max(0, i - context), i + context + 1).some((line) => line.sign !== ' ');
  if (lines.every((line) => line.sign === ' ')) return h('p.quiet', null, t('The text is the same.'));
  const shown = lines.map((line, i) => (isNear(i) ? line : i > 0 && isNear(i - 1) && null)).filter((line) => line !== false);
  return h('div.diff', null, shown.slice(0, mostShown).map((line) => (line
    ? h(`div.${{ '-': 'removed', '+': 'added', ' ': '' }[line.sign]}`, null, h('i', null, line.old), h('i', null, line.next), h('span', null, `${line.sign} ${line.text}`))
    : h('div.gap', null, '⋯'))),
  shown.length > mostShown && h('div.gap', null, t('{n} more lines are not shown.', { n: shown.length - mostShown })));
}

/** What differs in meaning, as the control plane puts it. @param {{subject: string, kind: string, text: string, budget_afresh?: string}[]} changes */
export function changeList(changes) {
  if (!changes.length) return h('p.quiet', null, t('No limit or setting changes.'));
  const kinds = { added: [t('added'), 'good'], removed: [t('removed'), 'bad'], changed: [t('changed'), 'info'] };
  return h('ul.changes', null, changes.map(({ subject, kind, text, budget_afresh: budget }) =>
    h('li', null, badge(...kinds[kind]), h('div', null, code(subject), ' ', text.replace(/^(added|removed), /, ''),
      budget && [' ', badge(t('Budget starts afresh'), 'bad')]))));
}
