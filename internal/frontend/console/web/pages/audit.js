import { get } from '../api.js';
import { h } from '../dom.js';
import { submitListener } from '../form.js';
import { escapeInvisible, formatNumber } from '../format.js';
import { explainHref } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { badge, button, card, emptyState, heading, table, timestamp } from '../ui.js';

/** @import { AuditEntry, AuditPage } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */
/** @import { Column } from '../ui.js' */

const pageSize = 50;
const maxEntries = 1000;
const alarmingAction = /refus|fail|bypass|burn|reject|rolled_back|stale|opened|overloaded|degraded|dead|dropped|wrong/;

/**
 * Renders the audit log's latest entries, with a form to filter them.
 * @param {AbortSignal} signal Stops the page's polling.
 * @returns {Child}
 */
export function auditPage(signal) {
  /** @type {Record<string, string>} */
  const filter = {};
  let limit = pageSize;
  const load = () => get('audit', { ...filter, latest: true, limit });
  const view = liveView(signal, load, render, { intervalMs: 5000 });

  /**
   * @param {AuditPage} page
   * @returns {Child}
   */
  function render({ entries, head }) {
    const mayHaveOlder = entries.length === limit && limit < maxEntries;
    return card(
      {
        title: t('Entries: {n}', { n: formatNumber(head.seq) }),
        description: t('Each has the hash of the one before. The command weir audit verifies and exports them.'),
      },
      entries.length
        ? auditTable(entries, { showSubject: true })
        : emptyState(
            'audit',
            t('No entry matches'),
            t('An action matches by any part of its name. The others must be whole.'),
          ),
      mayHaveOlder && h('div.actions', null, button(t('Show older'), showOlder)),
    );
  }

  function showOlder() {
    limit = Math.min(4 * limit, maxEntries);
    view.refresh();
  }

  const onsubmit = submitListener((form) => {
    for (const [name, value] of form) {
      filter[name] = String(value).trim();
    }
    view.refresh();
  });

  return [
    heading(t('Audit log'), t('Who changed what, and what the nodes went through.')),
    h(
      'form.search',
      { role: 'search', onsubmit },
      filterInput('action', t('Action, like reset')),
      filterInput('actor', t('Token’s name')),
      filterInput('subject', t('Subject, like version 7')),
      filterInput('node', t('Node')),
      h('button', { type: 'submit' }, t('Filter')),
    ),
    view,
  ];
}

/**
 * @param {string} name The query parameter that the input sets.
 * @param {string} label
 */
function filterInput(name, label) {
  return h('input', { name, type: 'search', 'aria-label': label, placeholder: label, autocomplete: 'off' });
}

/**
 * Renders audit entries as a table, with the newest at the top.
 * @param {AuditEntry[]} entries Oldest first, as the API returns them.
 * @param {{showSubject: boolean}} options
 * @returns {HTMLElement}
 */
export function auditTable(entries, { showSubject }) {
  /** @type {Column<AuditEntry>[]} */
  const columns = [
    [t('Time'), (entry) => timestamp(entry.time), 'tight'],
    [t('Who'), (entry) => entry.node || entry.actor, 'tight'],
    [t('Action'), (entry) => badge(entry.action, alarmingAction.test(entry.action) ? 'warn' : '')],
  ];
  if (showSubject) {
    columns.push([t('Subject'), subjectCell, 'roomy']);
  }
  columns.push([t('Details'), detailsCell]);
  return table(entries.toReversed(), columns);
}

/**
 * Shows an entry's subject, as a link if it is a version or a denial.
 * @param {AuditEntry} entry
 */
function subjectCell({ subject = '' }) {
  const [, kind, id] = subject.match(/^(version|denial) ([0-9a-f]+)$/) ?? [];
  if (kind === 'denial') {
    return h('a', { href: explainHref(id) }, `denial …${id.slice(-8)}`);
  }
  if (kind === 'version') {
    return h('a', { href: `#/policy/${id}` }, subject);
  }
  return escapeInvisible(subject);
}

/** @param {AuditEntry} entry */
function detailsCell(entry) {
  const items = Object.entries(entry.details ?? {})
    .filter(([name]) => name !== 'digest')
    .map(([name, value]) => h('span', null, h('i', null, name), ' ', h('bdi', null, formatDetail(value))));
  return h('div.details', null, items);
}

/** @param {unknown} value Any JSON value. The items of an array are joined by semicolons. */
function formatDetail(value) {
  const parts = [value].flat();
  return parts.map((part) => (typeof part === 'string' ? escapeInvisible(part) : JSON.stringify(part))).join('; ');
}
