// The API's own words, for people.

import { t } from './language.js';
import { badge, code } from './ui.js';
import { h } from './dom.js';

/** The state of a version, an exemption, a node, a breaker or a queue. @param {string} state */
export function stateBadge(state) {
  const known = {
    proposed: [t('Awaiting approval'), 'warn'], approved: [t('Approved'), 'info'], rejected: [t('Rejected'), 'bad'], shadow: [t('In shadow'), 'info'],
    canary: [t('In canary'), 'info'], scheduled: [t('Scheduled'), 'info'], enforced: [t('Enforced'), 'good'], superseded: [t('Superseded')],
    rolled_back: [t('Rolled back'), 'bad'], outdated: [t('Outdated')], active: [t('Active'), 'good'], expired: [t('Expired')], revoked: [t('Revoked')],
    current: [t('Current'), 'good'], behind: [t('Behind'), 'warn'], refusing: [t('Refusing'), 'bad'], silent: [t('Silent'), 'bad'], stale: [t('Stale'), 'bad'],
    closed: [t('Closed'), 'good'], open: [t('Open'), 'bad'], half_open: [t('Half open'), 'warn'], none: [t('No breaker')],
    idle: [t('Idle'), 'good'], draining: [t('Draining'), 'info'], paused: [t('Paused'), 'warn'], retry_after: [t('Told to wait'), 'warn'],
    breaker_open: [t('Breaker open'), 'bad'], forced: [t('Forced'), 'warn'], no_upstream: [t('No upstream'), 'bad'], unavailable: [t('Unavailable'), 'bad'], degraded: [t('Degraded'), 'warn'],
  };
  return badge(...(known[state] ?? [state]));
}

/** A tenant, a route or a region, which may stand for none or for many. @param {string} name */
export function nameOf(name) {
  if (name === '') return h('span.quiet', null, t('(none)'));
  return name === '(others)' ? h('span.quiet', null, t('(all others)')) : code(name);
}

/** @param {number} n */
export const versionLink = (n) => h('a', { href: `#/policy/${n}` }, t('Version {n}', { n }));

/** @param {string} query a denial's id, or attributes */
export const explainLink = (query) => `#/explain/${encodeURIComponent(query)}`;

/** @param {{verdict: string, by: string, bypass?: boolean}} [review] */
export function reviewWords(review) {
  if (!review) return '';
  if (review.verdict !== 'approved') return t('Rejected by {name}', { name: review.by });
  return review.bypass ? t('Self-approved by {name}', { name: review.by }) : t('Approved by {name}', { name: review.by });
}
