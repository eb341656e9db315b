import { get, post } from '../api.js';
import { h } from '../dom.js';
import { describeReview, stateBadge, versionLink } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { button, card, code, heading, notice, table, timestamp } from '../ui.js';

/** @import { LimitSummary, Version } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */

/** @typedef {{version: number, limits: LimitSummary[]}} EnforcedLimits */

const pageSize = 20;
const maxVersions = 1000;
const maxLimitsShown = 200;

/**
 * Renders the list of the policy's versions, and the limits of the enforced version.
 * @param {AbortSignal} signal Stops the page's polling.
 * @returns {Child}
 */
export function policyPage(signal) {
  let limit = pageSize;
  /** @type {EnforcedLimits | undefined} It is loaded again only when another version is enforced. */
  let enforced;
  const view = liveView(signal, load, render);

  async function load() {
    const [status, { versions }] = await Promise.all([get('policy/status'), get('policy/versions', { limit })]);
    if (enforced?.version !== status.version) {
      enforced = await loadEnforcedLimits();
    }
    return { file: status.file, versions, enforced };
  }

  /**
   * @param {{file?: string, versions: Version[], enforced: EnforcedLimits}} data
   * @returns {Child}
   */
  function render(data) {
    const mayHaveOlder = data.versions.length === limit && limit < maxVersions;
    return [
      policyFileNotice(data.file),
      card(
        {
          title: t('Versions'),
          description: t('Each is approved by a second person, and can be tried in shadow and in a canary first.'),
        },
        versionTable(data.versions),
        mayHaveOlder && h('div.actions', null, button(t('Show older'), showOlder)),
      ),
      limitsCard(data.enforced),
    ];
  }

  function showOlder() {
    limit = Math.min(5 * limit, maxVersions);
    view.refresh();
  }

  const editLink = h('a.button.primary', { href: '#/policy/edit' }, t('Edit the policy'));
  return [heading(t('Policy'), t('What is enforced, and every change to it.'), editLink), view];
}

/**
 * Creates the notice that the policy comes from a file, and must be edited there. With no file, it returns null.
 * @param {string | undefined} file The path of the policy file, from the fleet's status.
 * @returns {HTMLElement | null}
 */
export function policyFileNotice(file) {
  if (!file) {
    return null;
  }
  return notice('info', t('The file {file} is the source of truth. Edit it there, and the node loads it.', { file }));
}

/**
 * Gets the summaries of the enforced limits, which the API gives as part of a validation.
 * @returns {Promise<EnforcedLimits>}
 */
async function loadEnforcedLimits() {
  const { source, keys, version } = await get('policy');
  const { limits } = await post('policy/validate', { source, keys });
  return { version, limits };
}

/** @param {Version[]} versions */
function versionTable(versions) {
  return table(versions, [
    [t('Version'), (row) => versionLink(row.version), 'tight'],
    [t('State'), (row) => stateBadge(row.state)],
    [t('Reason'), (row) => row.reason],
    [t('Author'), (row) => [row.author, h('small', null, describeReview(row.review))]],
    [t('Proposed'), (row) => timestamp(row.created_at)],
  ]);
}

/** @param {EnforcedLimits} enforced */
function limitsCard({ version, limits }) {
  const omitted = limits.length - maxLimitsShown;
  return card(
    { title: t('Limits in force'), description: versionLink(version) },
    table(limits.slice(0, maxLimitsShown), [
      [t('Limit'), (limit) => [code(limit.name), h('small', null, limit.algorithm)], 'tight'],
      [t('Allows'), (limit) => [limit.worst_case, h('small', null, limit.applies_to)]],
    ]),
    omitted > 0 && h('p.quiet', null, t('{n} more are in the version’s file.', { n: omitted })),
  );
}
