import { get } from '../api.js';
import { h } from '../dom.js';
import { span } from '../format.js';
import { t } from '../language.js';
import { badge, card, empty, heading, live, table, time } from '../ui.js';
import { stateBadge, versionLink } from '../words.js';

function store({ detail }) {
  if (!detail) return null;
  if (detail.store_error) return [badge(t('Down'), 'bad'), h('small', null, detail.store_error)];
  return [
    detail.ramp_left_ms > 0 ? badge(t('Recovering'), 'warn') : badge(t('Up'), 'good'),
    detail.degraded_ms > 0 && h('small', null, t('down for {span} in all', { span: span(detail.degraded_ms) })),
  ];
}

const region = (n) => [n.region, Object.entries(n.detail?.peers ?? {}).map(([name, failure]) => failure && h('small.bad', null, t('cannot reach {name}', { name })))];

/** @param {AbortSignal} signal */
export const nodes = (signal) => [
  heading(t('Nodes'), t('What each one runs, as of its last report.')),
  live(signal, () => get('nodes'), ({ nodes: all }) => [
    card({ title: t('Nodes: {n}', { n: all.length }) }, table(all.toSorted((a, b) => (a.state === 'current') - (b.state === 'current')), [
      [t('Node'), (n) => h('b', null, n.name)],
      [t('State'), (n) => [stateBadge(n.state), n.refusal && h('small', null, n.refusal)]],
      [t('Runs'), (n) => [versionLink(n.version), n.candidate > 0 && h('small', null, versionLink(n.candidate), ' ', stateBadge(n.stage))]],
      [t('Store'), store],
      ...(all.some((n) => n.region) ? [[t('Region'), region]] : []),
      [t('Up for'), (n) => span(Math.max(1000, Math.round(n.uptime_ms / 1000) * 1000))],
      [t('Reported'), (n) => time(n.seen_at)],
    ])),
    all.length < 2 && h('section.card', null, empty('nodes', t('Add a node'), t('Give it a token with the role node, this address, and the same Redis.'),
      h('code.line', null, 'weir token create fleet --role node'), h('code.line', null, `WEIR_CONTROL_TOKEN=… weir serve --control ${location.origin} --store redis://…`))),
  ]),
];
