import { caller, get, post } from '../api.js';
import { ask, reasonField } from '../dialog.js';
import { h } from '../dom.js';
import { bytes, instant, number, rough, share, span } from '../format.js';
import { t } from '../language.js';
import { badge, bar, button, card, empty, field, heading, live, notice, select, table } from '../ui.js';
import { stateBadge } from '../words.js';

/** @param {AbortSignal} signal */
export function gateway(signal) {
  const view = live(signal, load, ({ gateways, queues, forces, isHere }) => {
    if (!gateways.length) {
      return h('section.card', null, empty('gateway', t('No node runs a gateway'), t('A gateway puts limits, breakers, a cache and queues in front of any HTTP backend.'),
        h('code.line', null, 'weir serve --gateway gateway.yaml')));
    }
    const all = (part) => [...Map.groupBy(gateways.flatMap((g) => g[part] ?? []), (item) => item.name)].map(([name, each]) => ({ name, each }));
    const actions = { forces, then: view.refresh, unless: !isHere && t('This node runs no gateway. Use the weir command on one that does.') };
    return [
      gateways.some((g) => g.shared_cache === 'down') && notice('bad', t('The cache’s Redis is down, so each node has only its own memory.')),
      breakers(all('upstreams'), actions), routes(all('routes'), actions), caches(all('routes').filter((r) => r.each.some((one) => one.has_cache)), actions), queueCard(queues, actions),
    ];
  });
  return [heading(t('Gateway'), t('Breakers, caches and queues. Counts are since each node started.')), view];
}

/** This node is asked directly, so that what is done here shows at once. */
async function load() {
  const [{ nodes }, { forces }] = await Promise.all([get('nodes'), get('forces')]);
  const heard = nodes.filter((n) => n.detail?.gateway && n.state !== 'silent' && n.state !== 'stale');
  const own = heard.find((n) => n.name === caller.node);
  if (own) [own.detail.gateway, { queues: own.detail.queues }] = await Promise.all([get('gateway'), get('queues')]);
  const queues = new Map([...heard, own].flatMap((n) => n?.detail.queues ?? []).map((q) => [q.route, q]));
  return { gateways: heard.map((n) => n.detail.gateway), queues: [...queues.values()], forces, isHere: Boolean(own) };
}

const sum = (items, count) => items.reduce((total, item) => total + (count(item) ?? 0), 0);
const answers = (route, ...sources) => sum(sources, (source) => sum(route.each, (one) => one.answers[source]));

/** @param {'upstream' | 'route'} kind */
function forcing(kind, name, states, { forces, then }) {
  const force = forces.find((f) => f[kind] === name);
  const act = (form) => post('forces', { [kind]: name, reason: form.get('reason'), ...(force ? { state: 'auto' } : { state: form.get('state'), seconds: Number(form.get('seconds')) }) });
  const question = () => (force ? { title: t('End the force on {name}', { name }), verb: t('End the force'), fields: reasonField(false) } : {
    title: t('Force {name}', { name }), about: t('It holds on every node, and ends by itself.'), verb: t('Force'), danger: true,
    fields: [field(t('State'), select({ name: 'state' }, states)), field(t('Lasts'), select({ name: 'seconds' }, [[600, t('10 min')], [3600, t('1 hour')], [21600, t('6 hours')]])), reasonField()],
  });
  return h('div.actions', null, force && badge(t('Forced by {name} until {time}', { name: force.author, time: instant(force.expires) }), 'warn'),
    button(force ? t('End the force') : t('Force'), () => ask({ ...question(), done: t('Done.'), act, then }), { role: 'editor', kind: 'small' }));
}

const breakers = (upstreams, actions) => card({ title: t('Upstreams and breakers') }, table(upstreams, [
  [t('Upstream'), (u) => h('b', null, u.name)],
  [t('Breaker'), (u) => [...Map.groupBy(u.each, (one) => one.breaker)].map(([state, nodes]) => [stateBadge(state), u.each.length > 1 && ` × ${nodes.length} `])],
  [t('In flight'), (u) => number(sum(u.each, (one) => one.in_flight)), 'number'],
  [t('Adaptive limit'), (u) => sum(u.each, (one) => one.limit) || '–', 'number'],
  ['', (u) => forcing('upstream', u.name, [['open', t('Open: send it nothing')], ['closed', t('Closed: send it everything')]], actions)],
]));

function routes(rows, actions) {
  const count = (title, ...sources) => [title, (r) => number(answers(r, ...sources)), 'number'];
  return card({ title: t('Routes'), about: t('Where their answers came from.') }, table(rows, [
    [t('Route'), (r) => [h('b', null, r.name), h('small', null, r.each[0].upstream)]],
    count(t('Origin'), 'origin'), count(t('Cache'), 'cache'), count(t('Queue'), 'queue'), count(t('Stale copy'), 'stale'), count(t('Backup'), 'backup'), count(t('Static'), 'static'), count(t('Error'), 'error'),
    ['', (r) => forcing('route', r.name, [['degraded', t('Degraded: answer from fallbacks')]], actions)],
  ]));
}

function caches(rows, { then, unless }) {
  const purge = (route) => () => ask({
    title: t('Purge the cache of {name}', { name: route }), about: t('Nodes that share this one’s Redis lose their copies too.'), verb: t('Purge'), danger: true, done: t('Done.'), then,
    fields: [field(t('Path (optional)'), h('input', { name: 'path', placeholder: '/products/1', autocomplete: 'off' }), t('Leave it empty for the whole route.')), reasonField(false)],
    act: (form) => post('gateway/purge', { route, paths: [form.get('path').trim()].filter(Boolean), reason: form.get('reason') }),
  });
  const hits = (r) => [answers(r, 'cache', 'stale'), answers(r, 'cache', 'stale', 'origin')];
  return card({ title: t('Caches') }, rows.length ? table(rows, [
    [t('Route'), (r) => h('b', null, r.name)],
    [t('Hits'), (r) => h('span.gauge', null, bar(...hits(r), 'accent'), share(...hits(r))), 'number'],
    [t('In memory'), (r) => bytes(sum(r.each, (one) => one.cached_bytes)), 'number'],
    [t('Owed deletes'), (r) => number(sum(r.each, (one) => one.owed_deletes)), 'number'],
    ['', (r) => h('div.actions', null, button(t('Purge'), purge(r.name), { role: 'editor', kind: 'small', unless }))],
  ]) : h('p.quiet', null, t('No route has a cache.')));
}

function queueCard(queues, { then, unless }) {
  function toggle(q) {
    const verb = q.pause ? t('Resume') : t('Pause');
    return button(verb, () => ask({
      title: `${verb} ${q.route}`, about: t('A paused queue goes on accepting requests, and delivers none.'), verb, done: t('Done.'), fields: reasonField(false), then,
      act: (form) => post(`queues/${encodeURIComponent(q.route)}/${q.pause ? 'resume' : 'pause'}`, { reason: form.get('reason') }),
    }), { role: 'editor', kind: 'small', unless });
  }
  return card({ title: t('Queues') }, queues.length ? table(queues, [
    [t('Route'), (q) => h('b', null, q.route)],
    [t('State'), (q) => [stateBadge(q.state), q.error && h('small', null, q.error)]],
    [t('Depth'), (q) => `${number(q.depth)} / ${number(q.max_depth)}`, 'number'],
    [t('Oldest'), (q) => (q.depth ? span(q.oldest_ms) : '–'), 'number'],
    [t('A second'), (q) => rough(q.per_second), 'number'],
    [t('Dead'), (q) => h(q.dead ? 'b.bad' : 'span', null, number(q.dead)), 'number'],
    ['', (q) => h('div.actions', null, toggle(q))],
  ]) : h('p.quiet', null, t('No route has a queue.')));
}
