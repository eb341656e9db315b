import { get, post } from '../api.js';
import { ask, reasonField } from '../dialog.js';
import { fill, h } from '../dom.js';
import { instant, number, pair, parsePairs, span } from '../format.js';
import { t } from '../language.js';
import { badge, button, card, code, empty, facts, failure, heading, live, notice, table, time } from '../ui.js';
import { explainLink, versionLink } from '../words.js';

/** @param {AbortSignal} signal @param {string} query */
export function explain(signal, query) {
  const input = h('input', {
    name: 'query', type: 'search', value: query, autofocus: !query, autocomplete: 'off', spellcheck: 'false',
    'aria-label': t('A denial’s id, or attributes'), placeholder: t('A denial’s id, or attributes like tenant=acme path=/search'),
  });
  const result = h('div.stack');
  // What is typed stays out of the address and the browser's history, since it may have an API key in it.
  function run() {
    const text = input.value.trim();
    try {
      // An id may come with its header's name before it, and with attributes after it.
      const [, id, rest] = text.match(/^(?:[^=]*:)?\s*([^\s=:]+)(?:\s+([^\s=]+\s*=.*))?$/s) ?? (text.includes('=') ? [] : [text, text]);
      const attributes = Object.fromEntries(parsePairs(id ? rest ?? '' : text));
      fill(result, id ? byID(signal, id, attributes) : byAttributes(signal, attributes));
    } catch (error) {
      fill(result, failure(error));
    }
  }
  run();
  function onsubmit(event) {
    event.preventDefault();
    run();
  }
  return [
    heading(t('Explain'), t('Why a request was denied on any node, or what a caller would be told now.')),
    h('form.search', { role: 'search', onsubmit }, input, h('button.primary', { type: 'submit' }, t('Explain'))),
    result,
  ];
}

function byID(signal, id, guess) {
  const path = `denials/${encodeURIComponent(id.replaceAll('.', '') || '-')}`;
  const view = live(signal, () => (Object.keys(guess).length ? post(`${path}/confirm`, { attributes: guess }) : get(path)), (x) => {
    const attributes = x.confirmation?.matches ? guess : undefined;
    const mark = () => ask({
      title: x.marked_wrong ? t('Take the mark back') : t('Mark as wrong'), verb: x.marked_wrong ? t('Take the mark back') : t('Mark as wrong'), done: t('Saved.'), fields: reasonField(),
      about: t('Reports count a marked denial as a false one. It changes no limit and no counter.'),
      act: (form) => post(`denials/${x.id}/mark`, { reason: form.get('reason'), undo: Boolean(x.marked_wrong), attributes }), then: view.refresh,
    });
    return decision(x, t('Denied'), [
      button(x.marked_wrong ? t('Take the mark back') : t('Mark as wrong'), mark, { role: 'editor' }),
      x.reason === 'limit_exceeded' && x.key && resetButton(x, { denial: x.id, attributes }, view.refresh),
    ], [
      x.confirmation && (attributes ? notice('info', t('Confirmed: it was for {key}.', x.confirmation)) : notice('warn', t('It was not for {key}.', x.confirmation))),
      x.from_id && notice('info', t('That is read from the id. The denial has no record, so its numbers are not known.')),
      x.from_id && !x.key && x.keyed_by && notice('info', t('To see whether it was for a key, type that after the id: {example}', { example: x.keyed_by.map((name) => `${name}=…`).join(' ') })),
      x.like && notice('info', t('It was one of {n} like denials that share a record. The numbers and attributes are those of one a moment before.', { n: number(x.alike + 1) })),
      x.marked_wrong && notice('warn', t('{name} marked it as wrong at {time}: {reason}', { name: x.marked_wrong.by, time: instant(x.marked_wrong.at), reason: x.marked_wrong.reason })),
    ]);
  }, 0);
  return view;
}

function byAttributes(signal, attributes) {
  const isAsked = Object.keys(attributes).length > 0;
  const now = isAsked && live(signal, () => post('explain', { attributes }), (x) => {
    const unread = Object.keys(attributes).filter((name) => !Object.hasOwn(x.attributes, name));
    return decision(x, x.allowed ? t('Would be allowed now') : t('Would be denied now'), [
      x.reason === 'limit_exceeded' && resetButton(x, { limit: x.limit, attributes }, now.refresh),
    ], unread.length > 0 && notice('warn', t('The policy does not read {names}.', { names: unread.join(', ') })));
  }, 0);
  const latest = live(signal, () => post('denials/search', { attributes }), ({ denials, searched_since: since }) =>
    card({ title: isAsked ? t('Their latest denials') : t('Latest denials'), about: since && t('The search went back only to {time}.', { time: instant(since) }), actions: button(t('Refresh'), latest.refresh) },
      denials.length ? table(denials, [
        [t('Time'), (x) => h('a', { href: explainLink(x.id) }, time(x.time))],
        [t('Limit'), (x) => x.limit], [t('Key'), (x) => x.key && code(x.key)], [t('Version'), (x) => x.policy_version], [t('Node'), (x) => x.node],
        ['', (x) => [x.reason !== 'limit_exceeded' && badge(x.reason, 'warn'), x.alike > 0 && badge(t('and {n} like it', { n: number(x.alike) })), x.marked_wrong && badge(t('wrong'), 'bad')]],
      ]) : empty('check', t('No denial is on record'), t('Each denial has an id, in its Weir-Decision-Id header. Paste one above to see why it happened.'))), 0);
  return [now, latest];
}

const resetButton = (x, request, then) => button(t('Reset the counter'), () => ask({
  title: t('Reset the counter'), verb: t('Reset'), danger: true, done: t('The counter is reset.'), fields: reasonField(),
  about: t('{key} gets the whole quota of {limit} again, on every node. This cannot be undone.', x),
  act: (form) => post('counters/reset', { ...request, reason: form.get('reason') }), then,
}), { role: 'editor', kind: 'danger' });

const cause = (x) => ({
  ok: x.limits.length ? t('Every enforced limit that applies has room.') : t('No limit applies.'),
  exempt: t('The exemption {name} lifts a limit for it.', { name: x.exemption }),
  limit_exceeded: x.from_id ? t('The limit {limit} had no room for it.', x) : t('The limit {limit} has no room for {key}. A retry passes after {wait}.', { ...x, wait: span(x.retry_after_ms ?? 0) }),
  cost_too_large: t('Its cost is more than the limit {limit} ever allows.', x),
  missing_attribute: t('It lacks an attribute that the limit {limit} counts by.', x),
  unknown_caller: t('The lookup has no row for the caller.'),
  store_unavailable: t('The store gave no answer, and the limit {limit} does not admit without it.', x),
  overloaded: t('The node had no room or no time for it.'),
})[x.reason] ?? x.reason;

const decision = (x, title, actions, notes) => card({ title: h(x.allowed ? 'span.good' : 'span.bad', null, title), about: cause(x), actions }, notes,
  x.degraded && x.reason !== 'overloaded' && notice('warn', t('The store gave no answer, so failure modes decided. Under local, the numbers are those of the node’s emergency share.')),
  facts([
    [t('Time'), time(x.time)], [t('Policy'), [versionLink(x.policy_version), ' ', x.canary === x.policy_version && badge(t('In canary'), 'info')]],
    [t('Node'), x.node], [t('Region'), x.region], [t('Id'), x.id && code(x.id)],
  ]),
  x.limits.length > 0 && table(x.limits, [
    [t('Limit'), (l) => [h('b', null, l.name), l.owner && h('small', null, l.owner)]],
    [t('Verdict'), (l) => [l.allowed ? badge(t('Within'), 'good') : badge(t('Over'), l.shadow ? 'warn' : 'bad'), l.shadow && badge(t('shadow')), l.on_store_failure && badge(l.on_store_failure, 'warn')]],
    [t('Key'), (l) => code(l.key)],
    [t('Quota'), (l) => [l.quota, h('small', null, l.algorithm, l.override && ` · ${t('overridden')}`)]],
    [t('Cost'), (l) => [number(l.cost, 12), l.unit !== 'requests' && ` ${l.unit}`], 'number'],
    [t('Left'), (l) => number(l.remaining, 12), 'number'],
    [t('Full in'), (l) => (l.reset_after_ms ? span(l.reset_after_ms) : '–'), 'number'],
  ]),
  h('div.chips', null, Object.entries(x.attributes).map(([name, value]) => h('a', { href: explainLink(pair(name, value)) }, code(pair(name, value))))));
