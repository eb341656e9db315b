import { get } from '../api.js';
import { h } from '../dom.js';
import { number, visible } from '../format.js';
import { t } from '../language.js';
import { badge, button, card, empty, heading, live, table, time } from '../ui.js';
import { explainLink } from '../words.js';

const toneOf = (action) => (/refus|fail|bypass|burn|reject|rolled_back|stale|opened|overloaded|degraded|dead|dropped|wrong/.test(action) ? 'warn' : '');

function subject({ subject: text = '' }) {
  const [, kind, name] = text.match(/^(version|denial) ([0-9a-f]+)$/) ?? [];
  if (kind === 'denial') return h('a', { href: explainLink(name) }, `denial …${name.slice(-8)}`);
  return kind ? h('a', { href: `#/policy/${name}` }, text) : visible(text);
}

const details = (e) => h('div.details', null, Object.entries(e.details ?? {}).filter(([name]) => name !== 'digest').map(([name, value]) =>
  h('span', null, h('i', null, name), ' ', h('bdi', null, [value].flat().map((part) => (typeof part === 'string' ? visible(part) : JSON.stringify(part))).join('; ')))));

/** @param {any[]} log oldest first @param {boolean} withSubject */
export const entries = (log, withSubject) => table(log.toReversed(), [
  [t('Time'), (e) => time(e.time), 'tight'],
  [t('Who'), (e) => e.node || e.actor, 'tight'],
  [t('Action'), (e) => badge(e.action, toneOf(e.action))],
  ...(withSubject ? [[t('Subject'), subject, 'roomy']] : []),
  [t('Details'), details],
]);

/** @param {AbortSignal} signal */
export function audit(signal) {
  let filter = {};
  let limit = 50;
  const view = live(signal, () => get('audit', { ...filter, latest: true, limit }), ({ entries: log, head }) =>
    card({ title: t('Entries: {n}', { n: number(head.seq) }), about: t('Each has the hash of the one before. The command weir audit verifies and exports them.') },
      log.length ? entries(log, true) : empty('audit', t('No entry matches'), t('An action matches by any part of its name. The others must be whole.')),
      log.length === limit && limit < 1000 && h('div.actions', null, button(t('Show older'), () => {
        limit = Math.min(4 * limit, 1000);
        view.refresh();
      }))), 5000);
  function onsubmit(event) {
    event.preventDefault();
    filter = Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim()]));
    view.refresh();
  }
  const input = (name, label) => h('input', { name, type: 'search', 'aria-label': label, placeholder: label, autocomplete: 'off' });
  return [
    heading(t('Audit log'), t('Who changed what, and what the nodes went through.')),
    h('form.search', { role: 'search', onsubmit }, input('action', t('Action, like reset')), input('actor', t('Token’s name')), input('subject', t('Subject, like version 7')), input('node', t('Node')),
      h('button', { type: 'submit' }, t('Filter'))),
    view,
  ];
}
