// Turns the API's states, names and numbers into labels and links for people.

import { h } from './dom.js';
import { t } from './language.js';
import { badge, code } from './ui.js';

/** @import { Review } from '../types/api.js' */
/** @import { Tone } from './ui.js' */

/**
 * Creates the badge for the state of a version, an exemption, a node, a breaker or a queue. A state that the console
 * does not know is shown as the API spells it.
 * @param {string} state
 * @returns {HTMLElement}
 */
export function stateBadge(state) {
  /** @type {Record<string, [label: string, tone?: Tone]>} */
  const known = {
    // Versions and exemptions.
    proposed: [t('Awaiting approval'), 'warn'],
    approved: [t('Approved'), 'info'],
    rejected: [t('Rejected'), 'bad'],
    shadow: [t('In shadow'), 'info'],
    canary: [t('In canary'), 'info'],
    scheduled: [t('Scheduled'), 'info'],
    enforced: [t('Enforced'), 'good'],
    superseded: [t('Superseded')],
    rolled_back: [t('Rolled back'), 'bad'],
    outdated: [t('Outdated')],
    active: [t('Active'), 'good'],
    expired: [t('Expired')],
    revoked: [t('Revoked')],
    // Nodes.
    current: [t('Current'), 'good'],
    behind: [t('Behind'), 'warn'],
    refusing: [t('Refusing'), 'bad'],
    silent: [t('Silent'), 'bad'],
    stale: [t('Stale'), 'bad'],
    // Breakers.
    closed: [t('Closed'), 'good'],
    open: [t('Open'), 'bad'],
    half_open: [t('Half open'), 'warn'],
    none: [t('No breaker')],
    // Queues and routes.
    idle: [t('Idle'), 'good'],
    draining: [t('Draining'), 'info'],
    paused: [t('Paused'), 'warn'],
    retry_after: [t('Told to wait'), 'warn'],
    breaker_open: [t('Breaker open'), 'bad'],
    forced: [t('Forced'), 'warn'],
    no_upstream: [t('No upstream'), 'bad'],
    unavailable: [t('Unavailable'), 'bad'],
    degraded: [t('Degraded'), 'warn'],
  };
  const [label, tone] = known[state] ?? [state];
  return badge(label, tone);
}

/**
 * Shows the name of a tenant, a route or a region that requests are grouped by. In the API, '' is the group of the
 * requests that had none, and '(others)' is the sum of the groups that are not listed.
 * @param {string} name
 * @returns {HTMLElement}
 */
export function groupName(name) {
  if (name === '') {
    return h('span.quiet', null, t('(none)'));
  }
  if (name === '(others)') {
    return h('span.quiet', null, t('(all others)'));
  }
  return code(name);
}

/**
 * Creates a link to the page of a policy version.
 * @param {number} version
 * @returns {HTMLElement}
 */
export function versionLink(version) {
  return h('a', { href: `#/policy/${version}` }, t('Version {n}', { n: version }));
}

/**
 * Returns the address of the Explain page with a query filled in.
 * @param {string} query A denial's id, or attributes such as tenant=acme.
 * @returns {string}
 */
export function explainHref(query) {
  return `#/explain/${encodeURIComponent(query)}`;
}

/**
 * Says who approved or rejected something, as in "Approved by ann". It returns '' if there is no review yet.
 * @param {Review} [review]
 * @returns {string}
 */
export function describeReview(review) {
  if (!review) {
    return '';
  }
  const name = review.by;
  if (review.verdict !== 'approved') {
    return t('Rejected by {name}', { name });
  }
  return review.bypass ? t('Self-approved by {name}', { name }) : t('Approved by {name}', { name });
}
