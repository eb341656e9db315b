import { get } from '../api.js';
import { chart } from '../chart.js';
import { h } from '../dom.js';
import { number, pair, rough, share } from '../format.js';
import { t } from '../language.js';
import { badge, bar, card, choices, code, empty, heading, live, notice, table, tile } from '../ui.js';
import { explainLink, nameOf, stateBadge, versionLink } from '../words.js';

const listed = 8;
const oneDay = 86_400_000;
let last = '5min';

/** @param {AbortSignal} signal */
export function overview(signal) {
  const charts = { requests: chart(t('Requests a second'), 220), trouble: chart(t('Denials and errors a second'), 220) };
  const view = live(signal, load, (data) => draw(data, charts), 2500);
  const spans = [['5min', t('5 min')], ['1h', t('1 hour')], ['6h', t('6 hours')], ['1d', t('1 day')], ['7d', t('7 days')]];
  return [heading(t('Overview'), t('The whole fleet, as its nodes report every few seconds.'), choices(t('Time span'), spans, last, (value) => {
    last = value;
    view.refresh();
  })), view];
}

async function load() {
  const [traffic, status, { nodes }] = await Promise.all([get('traffic', { last }), get('policy/status'), get('nodes')]);
  const { entries } = await get('audit', { action: 'version_', since: new Date(1000 * traffic.points[0].at).toISOString(), latest: true });
  return { traffic, status, nodes, entries };
}

function draw({ traffic, status, nodes, entries }, charts) {
  const { points, step } = traffic;
  const rate = (count) => points.map((p) => count(p) / step);
  const times = points.map((p) => p.at);
  const marks = entries.filter((e) => e.action === 'version_enforced' || e.action === 'version_rolled_back')
    .map((e) => ({ at: Date.parse(e.time) / 1000, text: `v${e.details.to ?? e.subject.split(' ')[1]}` }));
  const denied = { name: t('Denied'), tone: 'bad', values: rate((p) => p.denied) };
  charts.requests.show({ times, marks, series: [{ name: t('Allowed'), tone: 'accent', values: rate((p) => p.requests - p.denied) }, denied] });
  charts.trouble.show({ times, marks, series: [denied,
    { name: t('Upstream errors'), tone: 'amber', isLine: true, values: rate((p) => p.upstream_errors) },
    { name: t('Without the store'), tone: 'info', isLine: true, values: rate((p) => p.degraded) }] });
  const current = nodes.filter((n) => n.state === 'current').length;
  const hasTraffic = traffic.requests > 0 || traffic.keys.length > 0;
  return [
    news(status, nodes),
    h('div.tiles', null,
      tile(t('Requests a second'), rough(points.at(-1).requests / step), t('{n} in this span', { n: number(traffic.requests) })),
      tile(t('Denied'), share(traffic.denied, traffic.requests), t('{n} in this span', { n: number(traffic.denied) })),
      tile(t('False denials'), number(traffic.marked_wrong), t('{share} of denials were marked wrong', { share: share(traffic.marked_wrong, traffic.denied) })),
      tile(t('Nodes current'), `${current} / ${nodes.length}`, versionLink(status.version), current < nodes.length ? 'warn' : '')),
    hasTraffic ? [
      h('div.columns', null, card({ title: t('Requests a second') }, charts.requests), card({ title: t('Denials and errors a second') }, charts.trouble)),
      h('div.columns', null, tenants(traffic.tenants), keys(traffic.keys)),
      limits(traffic.limits),
    ] : h('section.card', null, empty('overview', t('No requests in this span'), t('Ask a node for a decision, and it shows here within seconds.'), h('code.line', null, 'weir check tenant=acme user=alice'))),
  ];
}

/** What needs someone's eye, the worst first. */
function news(status, nodes) {
  const heard = nodes.filter((n) => n.detail && n.state !== 'silent' && n.state !== 'stale');
  const down = heard.filter((n) => n.detail.store_error);
  const open = new Set(heard.flatMap((n) => n.detail.gateway?.upstreams ?? []).filter((u) => u.breaker === 'open' || u.breaker === 'half_open').map((u) => u.name));
  const waiting = status.open.filter((v) => v.state === 'proposed');
  return [
    down.length > 0 && notice('bad', h('span', null, t('The store is down for {n} of {all} nodes, so failure modes decide.', { n: down.length, all: nodes.length })), h('a', { href: '#/nodes' }, t('Nodes'))),
    open.size > 0 && notice('warn', h('span', null, t('A breaker is open:'), ' ', [...open].join(', ')), h('a', { href: '#/gateway' }, t('Gateway'))),
    status.burned && Date.now() - Date.parse(status.burned.at) < oneDay && notice('warn',
      h('span', null, t('The canary of version {n} burned its error budget, and was rolled back.', { n: status.burned.version })), versionLink(status.burned.version)),
    status.rollout && notice('info', h('span', null, stateBadge(status.rollout.stage), ' ', t('Version {n} is being rolled out.', { n: status.rollout.version })), h('a', { href: `#/policy/${status.rollout.version}` }, t('See how it goes'))),
    waiting.slice(0, 3).map((v) => notice('info', h('span', null, t('Version {n} by {name} awaits approval.', { n: v.version, name: v.author })), h('a', { href: `#/policy/${v.version}` }, t('Review')))),
  ];
}

const deniedShare = (denied, all) => h('span.gauge', null, bar(denied, all), share(denied, all));

function tenants(rows) {
  const name = ({ tenant }) => (tenant && tenant !== '(others)' ? h('a', { href: explainLink(pair('tenant', tenant)) }, code(tenant)) : nameOf(tenant));
  return card({ title: t('Who is being limited'), about: t('Tenants, the most denied first.') },
    rows.some((row) => row.tenant) ? table(rows.slice(0, listed), [
      [t('Tenant'), name], [t('Requests'), (row) => number(row.requests), 'number'], [t('Denied'), (row) => number(row.denied), 'number'], [t('Share'), (row) => deniedShare(row.denied, row.requests), 'number'],
    ]) : empty('explain', t('No request had a tenant'), t('Give requests the attribute tenant, and they are broken down by it here and in reports.')));
}

function keys(rows) {
  // A key that stands for all callers, or for a missing attribute, names no attributes to ask about.
  const name = ({ key }) => (/(^|=)\(/.test(key) ? code(key) : h('a', { href: explainLink(key) }, code(key)));
  return card({ title: t('Top keys'), about: t('The heaviest counters of the last 20 seconds.') },
    rows.length ? table(rows.slice(0, listed), [
      [t('Key'), name], [t('Limit'), (row) => row.limit], [t('A second'), (row) => rough(row.per_second), 'number'],
      [t('Over'), (row) => h(row.denied_per_second ? 'b.bad' : 'span.quiet', null, rough(row.denied_per_second)), 'number'],
    ]) : empty('check', t('All quiet'), t('No limit has been asked about in the last seconds.')));
}

const limits = (rows) => rows.length > 0 && card({ title: t('Limits'), about: t('Each limit’s own verdict on the requests that it applied to.') },
  table(rows, [
    [t('Limit'), (row) => [code(row.name), ' ', row.shadow && badge(t('shadow'))]], [t('Requests'), (row) => number(row.requests), 'number'],
    [t('Over'), (row) => number(row.refused), 'number'], [t('Share'), (row) => deniedShare(row.refused, row.requests), 'number'],
  ]));
