import { get } from '../api.js';
import { changeList, textDiff } from '../diff.js';
import { h } from '../dom.js';
import { instant, number, share } from '../format.js';
import { t } from '../language.js';
import { bar, card, code, empty, facts, heading, icon, live, notice, table, tile, time } from '../ui.js';
import { reviewWords, stateBadge, versionLink } from '../words.js';
import { entries } from './audit.js';
import { versionActions } from './version-actions.js';

/** @param {AbortSignal} signal @param {string} rest the version's number */
export function version(signal, rest) {
  const n = Number(rest) || 0;
  let base;
  async function load() {
    const [v, { version: enforced, rollout, shadow, guard, file }, log] = await Promise.all([
      get(`policy/versions/${n}`), get('policy/status'), get('audit', { subject: `version ${n}`, latest: true, limit: 50 })]);
    base ??= v.base ? (await get(`policy/versions/${v.base}`)).source : '';
    return { v, status: { enforced, rollout, file }, shadow: v.rollout && shadow, guard: v.rollout && guard, log: log.entries };
  }
  const view = live(signal, load, ({ v, status, shadow, guard, log }) => [
    ending(v, log),
    card({ title: [stateBadge(v.state), ' ', v.reason], actions: versionActions(v, status, view.refresh) },
      steps(v, log),
      facts([
        [t('Author'), v.author], [t('Owner'), v.owner], [t('Proposed'), time(v.created_at)], [t('Review'), reviewWords(v.review)],
        [t('Based on'), v.base && versionLink(v.base)], [t('Takes effect'), v.effective_at && time(v.effective_at)],
      ]),
      changeList(v.changes),
      v.acknowledged?.map((name) => notice('warn', t('It is acknowledged that budget {name} starts afresh.', { name })))),
    v.state === 'canary' && canary(v, guard),
    shadow && shadowResults(shadow, status.enforced),
    card({ title: t('Diff'), actions: h('a', { href: `#/policy/edit/${n}` }, t('Edit from this version')) }, textDiff(base, v.source)),
    card({ title: t('History') }, entries(log, false)),
  ], 2000);
  return [heading([h('a.crumb', { href: '#/policy' }, t('Policy')), t('Version {n}', { n })], null, h('a.button', { href: `#/report/${n}` }, t('Did it help?'))), view];
}

/** Why it was taken back, if that is the last that happened to it. */
function ending(v, log) {
  const [before, latest] = [log.at(-2), log.at(-1)];
  if (v.state === 'outdated') return notice('warn', t('Another version has been enforced since this one was proposed, so it can no longer be promoted.'));
  if (v.state !== 'rolled_back' || before?.action !== 'error_budget_burned') return null;
  const { extra_denials: extra, requests, budget } = before.details;
  return notice('bad', t('Weir rolled this canary back at {time}: it newly denied {extra} of {requests} requests, beyond its error budget of {budget}.', {
    time: instant(latest.time), extra: number(extra), requests: number(requests), budget,
  }));
}

function steps(v, log) {
  const reached = (stage) => log.some((e) => e.action === 'version_promoted' && e.details.to === stage);
  return h('ol.steps', null, [
    ['proposed', t('Proposed'), true], ['shadow', t('Shadow'), reached('shadow')], ['approved', t('Approved'), v.review?.verdict === 'approved'],
    ['canary', t('Canary'), reached('canary')], ['enforced', t('Enforced'), log.some((e) => e.action === 'version_enforced')],
  ].map(([state, title, isDone]) => h(isDone ? 'li.done' : 'li', { 'aria-current': v.state === state && 'step' }, h('i', null, isDone && icon('check')), title)));
}

function canary({ rollout }, guard) {
  const burn = (label, b) => tile(label, `${number(b.extra_denials)} / ${number(b.allowed_denials)}`,
    [bar(b.extra_denials, b.allowed_denials), t('extra denials, of those allowed in {n} requests', { n: number(b.requests) })]);
  return card({ title: t('Canary'), about: t('Since {time}.', { time: instant(rollout.since) }) },
    h('div.tiles', null,
      tile(t('Share by {name}', { name: rollout.by }), `${rollout.percent ?? 0}%`, rollout.include && t('and {values}', { values: rollout.include.slice(0, 10).join(', ') })),
      guard && [burn(t('Error budget of {n}%', { n: rollout.error_budget }), guard.whole), burn(t('In the last 10 minutes'), guard.recent)]),
    !guard && notice('warn', t('It has no error budget, so only a person will roll it back.')));
}

function shadowResults(s, enforced) {
  const differences = (rows, name) => table(rows, [name, [t('Newly denied'), (d) => number(d.newly_denied), 'number'], [t('Newly admitted'), (d) => number(d.newly_admitted), 'number']]);
  const ofRequests = (n) => t('{share} of requests', { share: share(n, s.compared) });
  return card({ title: t('Shadow results'), about: t('How it would have answered live traffic, against version {n}.', { n: enforced }) },
    s.compared ? h('div.tiles', null,
      tile(t('Compared'), number(s.compared), s.skipped > 0 && t('{n} more were not', { n: number(s.skipped) })),
      tile(t('Newly denied'), number(s.newly_denied), ofRequests(s.newly_denied), s.newly_denied ? 'bad' : ''),
      tile(t('Newly admitted'), number(s.newly_admitted), ofRequests(s.newly_admitted)))
      : empty('overview', t('No requests yet'), t('Each one is compared as it comes.')),
    s.limits.length > 0 && h('div.columns', null,
      differences(s.limits, [t('Limit'), (d) => code(d.limit)]), differences(s.keys.slice(0, 10), [t('Key'), (d) => [code(d.key), h('small', null, d.limit)]])));
}
