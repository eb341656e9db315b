import { get, post } from '../api.js';
import { ask, reasonField } from '../dialog.js';
import { h } from '../dom.js';
import { number, pair, parsePairs } from '../format.js';
import { t } from '../language.js';
import { button, card, code, empty, field, heading, live, select, table, time } from '../ui.js';
import { reviewWords, stateBadge } from '../words.js';
import { reviewButtons } from './version-actions.js';

/** @param {AbortSignal} signal */
export function exemptions(signal) {
  const add = (kind) => button(t('Request an exemption'), () => request(view.refresh), { role: 'editor', kind });
  const view = live(signal, () => get('exemptions', { all: true }), ({ exemptions: all }) => {
    const isOpen = (x) => x.state === 'proposed' || x.state === 'active';
    const ended = all.filter((x) => !isOpen(x)).slice(0, 50);
    return [
      all.some(isOpen) ? card({ title: t('In force, or awaiting approval') }, list(all.filter(isOpen), view.refresh)) : h('section.card', null,
        empty('exemptions', t('No one is exempt'), t('An exemption lifts limits for some callers, for an import or a launch, and then ends by itself.'), add(''))),
      ended.length > 0 && card({ title: t('Ended') }, list(ended)),
    ];
  });
  return [heading(t('Exemptions'), t('Limits lifted for a while, with no new version.'), add('primary')), view];
}

const list = (rows, then) => table(rows, [
  [t('For'), (x) => [
    x.match ? Object.entries(x.match).flatMap(([name, values]) => values.map((value) => [code(pair(name, value)), ' '])) : h('b', null, t('Everyone')), h('small', null, x.reason)]],
  [t('Lifts'), (x) => x.limits?.join(', ') ?? t('Every limit')],
  [t('State'), (x) => stateBadge(x.state)],
  [t('Author'), (x) => [x.author, h('small', null, reviewWords(x.review))]],
  [t('Ends'), (x) => time(x.expires)],
  [t('Uses'), (x) => number(x.uses), 'number'],
  ['', (x) => then && h('div.actions', null, x.state === 'proposed' && reviewButtons(`exemptions/${x.id}`, x.author, then, 'small'), button(t('Revoke'), () => ask({
    title: t('Revoke this exemption'), about: t('The limits apply again at once.'), verb: t('Revoke'), danger: true, done: t('Revoked.'), fields: reasonField(false), then,
    act: (form) => post(`exemptions/${x.id}/revoke`, { reason: form.get('reason') }),
  }), { role: 'editor', kind: 'small.danger' }))],
]);

function request(then) {
  const hour = 3600;
  ask({
    title: t('Request an exemption'), about: t('It lifts nothing until someone else approves it.'), verb: t('Request'), done: t('It awaits approval.'), then,
    fields: [
      field(t('For'), h('input', { name: 'match', required: true, pattern: '.*\\S.*', placeholder: 'tenant=acme', autocomplete: 'off' }), t('Attributes that must all match. Give a name twice for either of two values.')),
      field(t('Limits to lift'), h('input', { name: 'limits', autocomplete: 'off' }), t('With commas between. Leave it empty to lift them all.')),
      field(t('Lasts'), select({ name: 'seconds' }, [[hour, t('1 hour')], [6 * hour, t('6 hours')], [24 * hour, t('1 day')], [168 * hour, t('7 days')]])),
      reasonField(),
    ],
    act(form) {
      const match = Object.create(null);
      for (const [name, value] of parsePairs(form.get('match'))) (match[name] ??= []).push(value);
      const limits = form.get('limits').split(/[,，]/).map((name) => name.trim()).filter(Boolean);
      return post('exemptions', { match, limits, seconds: Number(form.get('seconds')), reason: form.get('reason') });
    },
  });
}
