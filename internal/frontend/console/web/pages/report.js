import { get, send } from '../api.js';
import { fill, h } from '../dom.js';
import { instant, number, rough, visible } from '../format.js';
import { t } from '../language.js';
import { badge, button, card, choices, empty, heading, live, notice, select, table, toast } from '../ui.js';
import { nameOf, versionLink } from '../words.js';

/** @param {AbortSignal} signal @param {string} rest any version's number */
export function report(signal, rest) {
  const query = { version: Number(rest) || 0, window: '1h' };
  const picker = h('span');
  const load = () => Promise.all([get('report', query), get('policy/versions')]);
  const view = live(signal, load, ([r, { versions }]) => {
    const numbers = [...new Set([r.version, ...versions.map((v) => v.version)])].sort((a, b) => b - a);
    fill(picker, select({ 'aria-label': t('Version'), onchange: (event) => (location.hash = `#/report/${event.target.value}`) }, numbers.map((n) => [n, t('Version {n}', { n })]), r.version));
    return r.comparisons.length ? r.comparisons.map(comparison) : h('section.card', null,
      empty('report', t('Nothing to compare yet'), t('A version has a report once it is in a canary, or has replaced another.'), versionLink(r.version)));
  }, 0);
  async function download() {
    try {
      const file = await (await send(`report?${new URLSearchParams({ ...query, format: 'csv' })}`)).blob();
      const link = h('a', { href: URL.createObjectURL(file), download: 'weir-report.csv' });
      link.click();
      URL.revokeObjectURL(link.href);
    } catch (error) {
      toast(error.message, 'warn');
    }
  }
  function onchange(event) {
    query.window = event.target.value;
    view.refresh();
  }
  return [heading(t('Reports'), t('Did it help? Figures are for each thousand requests, so a quiet hour is no win.'), picker,
    select({ 'aria-label': t('Time before and after'), onchange }, [['10min', t('10 min')], ['1h', t('1 hour')], ['1d', t('1 day')], ['7d', t('7 days')]], query.window),
    button(t('Refresh'), view.refresh), button(t('Export CSV'), download)), view];
}

const titleOf = (m) => ({
  denials: t('Denials'), false_denials: t('False denials'), upstream_answers: t('Upstream answers'), upstream_5xx: t('Upstream 5xx'), upstream_p99: t('Upstream p99'),
  overloads: t('Overloads'), store_operations: t('Store operations'), outcome: t('Outcome {name}', { name: visible(m.outcome ?? '') }),
})[m.name] ?? m.name;

const figure = (m, n) => (n === null ? '–' : rough(n) + (m.unit === 'ms' ? ' ms' : ''));

/** Whether more denials, answers or outcomes are good is for a person to say. */
function toneOf(m) {
  if (m.verdict !== 'higher' && m.verdict !== 'lower') return '';
  if (['denials', 'upstream_answers', 'outcome'].includes(m.name)) return 'info';
  return m.verdict === 'higher' ? 'bad' : 'good';
}

const verdict = (m) => (toneOf(m) ? badge(m.verdict === 'higher' ? t('↑ Higher') : t('↓ Lower'), toneOf(m))
  : h('span.quiet', null, { no_clear_change: t('No clear change'), too_little_data: t('Too little data'), no_data: t('No data') }[m.verdict]));

function comparison(c) {
  const [title, old, next] = c.kind === 'canary_and_rest' ? [t('Canary against the rest'), t('The rest'), t('Canary')] : [t('After against before'), t('Before'), t('After')];
  const side = (name, s, n) => h('span.line', null, t('{name}: version {version}, {n} requests, {from} to {to}', { name, version: s.version, n: number(n), from: instant(s.from), to: instant(s.to) }));
  const dimensions = [['tenant', t('Tenant')], ['route', t('Route')], ['region', t('Region')]].filter(([name]) => c.by[name].length);
  const parts = h('div');
  const showParts = (name) => fill(parts, breakdown(c.by[name], dimensions.find(([other]) => other === name)[1], c.all.measures));
  if (dimensions.length) showParts(dimensions[0][0]);
  return card({ title, about: [side(old, c.old, c.all.old_requests), side(next, c.new, c.all.new_requests)] },
    c.kind === 'canary_and_rest' && h('p.quiet', null, t('These are different callers, so a difference may be theirs and not the version’s.')),
    c.all.too_little_data && notice('warn', t('Too little data: a verdict needs 1,000 requests on each side.')),
    c.all.no_upstream_data && notice('info', t('No data from upstream, on one side or both. That takes the gateway, or a status and latency_ms at /v1/finish.')),
    table(c.all.measures, [[t('For each 1,000 requests'), titleOf], [old, (m) => figure(m, m.old), 'number'], [next, (m) => figure(m, m.new), 'number'], [t('Verdict'), verdict, 'number']]),
    dimensions.length > 0 && [h('header', null, h('h3', null, t('In its parts')), choices(t('Break down by'), dimensions, dimensions[0][0], showParts)), parts]);
}

function breakdown(sections, title, overall) {
  const change = (wanted) => (section) => {
    const m = section.measures.find((other) => other.name === wanted.name && other.outcome === wanted.outcome);
    return m && h(toneOf(m) ? `b.${toneOf(m)}` : 'span.quiet', null, `${figure(m, m.old)} → ${figure(m, m.new)}`);
  };
  return table(sections, [
    [title, (s) => [nameOf(s.name), s.too_little_data && h('small', null, t('Too little data'))]],
    [t('Requests'), (s) => `${number(s.old_requests)} → ${number(s.new_requests)}`, 'number'],
    ...overall.filter((m) => m.name !== 'upstream_answers' && (m.name === 'denials' || m.old || m.new)).map((m) => [titleOf(m), change(m), 'number']),
  ]);
}
