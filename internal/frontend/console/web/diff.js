// Shows how two policies differ: line by line, and in meaning.

import { h } from './dom.js';
import { t } from './language.js';
import { badge, code } from './ui.js';

/** @import { Change } from '../types/api.js' */

/**
 * @typedef {object} DiffLine
 * @property {' ' | '-' | '+'} sign Whether the line is unchanged, removed or added.
 * @property {string} text
 * @property {number} [oldNumber] The line's number in the old text, from 1. An added line has none.
 * @property {number} [newNumber] The line's number in the new text, from 1. A removed line has none.
 */

// Beyond this many pairs of lines, no table is built to align the lines between the first and the last difference.
const maxLinePairs = 4_000_000;
const contextLines = 3;
const maxShownLines = 2000;
const classBySign = { '-': 'removed', '+': 'added', ' ': '' };

/** @param {string} text */
function splitLines(text) {
  return text ? text.replace(/\r?\n$/, '').split(/\r?\n/) : [];
}

/**
 * Returns a function that gives the length of the longest common subsequence of a[i..endA) and b[j..endB), for any
 * i and j from start on. If the table for that would be too large, the function always gives 0.
 * @param {string[]} a
 * @param {string[]} b
 * @param {{start: number, endA: number, endB: number}} range
 * @returns {(i: number, j: number) => number}
 */
function commonLengths(a, b, { start, endA, endB }) {
  const rows = endA - start + 1;
  const columns = endB - start + 1;
  if (rows * columns > maxLinePairs) {
    return () => 0;
  }
  const lengths = new Uint32Array(rows * columns);
  /** @type {(i: number, j: number) => number} */
  const cell = (i, j) => (i - start) * columns + j - start;
  for (let i = endA - 1; i >= start; i--) {
    for (let j = endB - 1; j >= start; j--) {
      if (a[i] === b[j]) {
        lengths[cell(i, j)] = lengths[cell(i + 1, j + 1)] + 1;
      } else {
        lengths[cell(i, j)] = Math.max(lengths[cell(i + 1, j)], lengths[cell(i, j + 1)]);
      }
    }
  }
  return (i, j) => lengths[cell(i, j)];
}

/**
 * Returns the lines of both texts in order, each marked as unchanged, removed or added. The unchanged lines are a
 * longest common subsequence, unless the part that differs is very large.
 * @param {string} before
 * @param {string} after
 * @returns {DiffLine[]}
 */
export function diffLines(before, after) {
  const a = splitLines(before);
  const b = splitLines(after);

  // The lines that the texts share at their start and at their end need no table.
  let start = 0;
  let endA = a.length;
  let endB = b.length;
  while (start < endA && start < endB && a[start] === b[start]) {
    start++;
  }
  while (start < endA && start < endB && a[endA - 1] === b[endB - 1]) {
    endA--;
    endB--;
  }
  const commonLength = commonLengths(a, b, { start, endA, endB });

  /** @type {DiffLine[]} */
  const lines = [];
  let i = 0;
  let j = 0;
  while (i < a.length || j < b.length) {
    const isInSharedEnd = i < start || (i >= endA && j >= endB);
    if (isInSharedEnd || (i < endA && j < endB && a[i] === b[j])) {
      lines.push({ sign: ' ', text: a[i], oldNumber: i + 1, newNumber: j + 1 });
      i++;
      j++;
    } else if (i < endA && (j >= endB || commonLength(i + 1, j) >= commonLength(i, j + 1))) {
      lines.push({ sign: '-', text: a[i], oldNumber: i + 1 });
      i++;
    } else {
      lines.push({ sign: '+', text: b[j], newNumber: j + 1 });
      j++;
    }
  }
  return lines;
}

/**
 * Keeps the changed lines and their context. Each run of lines that is dropped after a kept line becomes one null.
 * @param {DiffLine[]} lines
 * @returns {(DiffLine | null)[]}
 */
function collapseUnchanged(lines) {
  const kept = [];
  let wasNearChange = false;
  for (const [i, line] of lines.entries()) {
    const neighbours = lines.slice(Math.max(0, i - contextLines), i + contextLines + 1);
    const isNearChange = neighbours.some((other) => other.sign !== ' ');
    if (isNearChange) {
      kept.push(line);
    } else if (wasNearChange) {
      kept.push(null);
    }
    wasNearChange = isNearChange;
  }
  return kept;
}

/** @param {DiffLine | null} line A line, or null for a gap. */
function diffRow(line) {
  if (!line) {
    return h('div.gap', null, '⋯');
  }
  return h(
    `div.${classBySign[line.sign]}`,
    null,
    h('i', null, line.oldNumber),
    h('i', null, line.newNumber),
    h('span', null, `${line.sign} ${line.text}`),
  );
}

/**
 * Renders a unified diff of two texts, cut off after 2,000 lines, or a note that the texts are the same.
 * @param {string} before
 * @param {string} after
 * @returns {HTMLElement}
 */
export function textDiff(before, after) {
  const lines = diffLines(before, after);
  if (lines.every((line) => line.sign === ' ')) {
    return h('p.quiet', null, t('The text is the same.'));
  }
  const rows = collapseUnchanged(lines);
  const omitted = rows.length - maxShownLines;
  return h(
    'div.diff',
    null,
    rows.slice(0, maxShownLines).map(diffRow),
    omitted > 0 && h('div.gap', null, t('{n} more lines are not shown.', { n: omitted })),
  );
}

/** @param {Change['kind']} kind */
function kindBadge(kind) {
  switch (kind) {
    case 'added':
      return badge(t('added'), 'good');
    case 'removed':
      return badge(t('removed'), 'bad');
    case 'changed':
      return badge(t('changed'), 'info');
  }
}

/** @param {Change} change */
function changeItem(change) {
  // The badge already says "added" or "removed".
  const text = change.text.replace(/^(added|removed), /, '');
  const budgetWarning = change.budget_afresh && [' ', badge(t('Budget starts afresh'), 'bad')];
  return h('li', null, kindBadge(change.kind), h('div', null, code(change.subject), ' ', text, budgetWarning));
}

/**
 * Renders the changes to limits and settings, in the control plane's words, or a note that there are none.
 * @param {Change[]} changes
 * @returns {HTMLElement}
 */
export function changeList(changes) {
  if (!changes.length) {
    return h('p.quiet', null, t('No limit or setting changes.'));
  }
  return h('ul.changes', null, changes.map(changeItem));
}
