import { get } from '../api.js';
import { changeList, textDiff } from '../diff.js';
import { h } from '../dom.js';
import { formatNumber, formatPercent, formatTime } from '../format.js';
import { describeReview, stateBadge, versionLink } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { bar, card, code, emptyState, factList, heading, icon, notice, table, tile, timestamp } from '../ui.js';
import { auditTable } from './audit.js';
import { versionActions } from './version-actions.js';

/** @import { AuditEntry, Burn, BurnDetails, Difference, Guard, Rollout } from '../../types/api.js' */
/** @import { ShadowResults, Version, VersionWithSource } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */
/** @import { Column } from '../ui.js' */
/** @import { RolloutStatus } from './version-actions.js' */

/**
 * @typedef {object} VersionData
 * @property {VersionWithSource} version
 * @property {string} baseSource The text of the version that this one is based on, or '' if there is none.
 * @property {RolloutStatus} status
 * @property {ShadowResults} [shadow] Only while this version is being rolled out.
 * @property {Guard} [guard] How much of its error budget the canary has used, while this version is being rolled out.
 * @property {AuditEntry[]} log The version's latest audit entries, oldest first.
 */

const maxLogEntries = 50;
const maxListed = 10;

/**
 * Renders one version of the policy: its progress, changes, shadow and canary results, diff and history, with the
 * buttons for its next steps.
 * @param {AbortSignal} signal Stops the page's polling.
 * @param {string} subpath The version's number.
 * @returns {Child}
 */
export function versionPage(signal, subpath) {
  const number = Number(subpath) || 0;
  /** @type {string | undefined} A version's text never changes, so this is loaded once. */
  let baseSource;
  const view = liveView(signal, load, render, { intervalMs: 2000 });

  /** @returns {Promise<VersionData>} */
  async function load() {
    const [version, fleet, audit] = await Promise.all([
      get(`policy/versions/${number}`),
      get('policy/status'),
      get('audit', { subject: `version ${number}`, latest: true, limit: maxLogEntries }),
    ]);
    baseSource ??= version.base ? (await get(`policy/versions/${version.base}`)).source : '';
    return {
      version,
      baseSource,
      status: { enforced: fleet.version, rollout: fleet.rollout, file: fleet.file },
      shadow: version.rollout && fleet.shadow,
      guard: version.rollout && fleet.guard,
      log: audit.entries,
    };
  }

  /**
   * @param {VersionData} data
   * @returns {Child}
   */
  function render(data) {
    const { version, status, shadow, guard, log } = data;
    const editLink = h('a', { href: `#/policy/edit/${number}` }, t('Edit from this version'));
    return [
      endNotice(version, log),
      summaryCard(version, log, versionActions(version, status, view.refresh)),
      version.state === 'canary' && version.rollout && canaryCard(version.rollout, guard),
      shadow && shadowCard(shadow, status.enforced),
      card({ title: t('Diff'), actions: editLink }, textDiff(data.baseSource, version.source)),
      card({ title: t('History') }, auditTable(log, { showSubject: false })),
    ];
  }

  const title = [h('a.crumb', { href: '#/policy' }, t('Policy')), t('Version {n}', { n: number })];
  const reportLink = h('a.button', { href: `#/report/${number}` }, t('Did it help?'));
  return [heading(title, null, reportLink), view];
}

/**
 * Returns a notice if the version is outdated, or was last rolled back for burning its error budget. Otherwise null.
 * @param {Version} version
 * @param {AuditEntry[]} log
 */
function endNotice(version, log) {
  if (version.state === 'outdated') {
    return notice(
      'warn',
      t('Another version has been enforced since this one was proposed, so it can no longer be promoted.'),
    );
  }
  const cause = log.at(-2);
  if (version.state !== 'rolled_back' || cause?.action !== 'error_budget_burned') {
    return null;
  }
  const rollback = log[log.length - 1];
  const { extra_denials: extra, requests, budget } = /** @type {BurnDetails} */ (cause.details);
  const text = t(
    'Weir rolled this canary back at {time}: it newly denied {extra} of {requests} requests, beyond its error budget of {budget}.',
    { time: formatTime(rollback.time), extra: formatNumber(extra), requests: formatNumber(requests), budget },
  );
  return notice('bad', text);
}

/**
 * @param {Version} version
 * @param {AuditEntry[]} log
 * @param {Child} actions
 */
function summaryCard(version, log, actions) {
  return card(
    { title: [stateBadge(version.state), ' ', version.reason], actions },
    progressSteps(version, log),
    factList([
      [t('Author'), version.author],
      [t('Owner'), version.owner],
      [t('Proposed'), timestamp(version.created_at)],
      [t('Review'), describeReview(version.review)],
      [t('Based on'), version.base && versionLink(version.base)],
      [t('Takes effect'), version.effective_at && timestamp(version.effective_at)],
    ]),
    changeList(version.changes),
    version.acknowledged?.map((name) =>
      notice('warn', t('It is acknowledged that budget {name} starts afresh.', { name })),
    ),
  );
}

/**
 * Shows the steps from proposal to enforcement, with a tick on each that the version has reached.
 * @param {Version} version
 * @param {AuditEntry[]} log
 */
function progressSteps(version, log) {
  /** @param {Rollout['stage']} stage */
  const wasPromotedTo = (stage) =>
    log.some(({ action, details }) => action === 'version_promoted' && details.to === stage);
  const steps = [
    { state: 'proposed', title: t('Proposed'), isDone: true },
    { state: 'shadow', title: t('Shadow'), isDone: wasPromotedTo('shadow') },
    { state: 'approved', title: t('Approved'), isDone: version.review?.verdict === 'approved' },
    { state: 'canary', title: t('Canary'), isDone: wasPromotedTo('canary') },
    { state: 'enforced', title: t('Enforced'), isDone: log.some(({ action }) => action === 'version_enforced') },
  ];
  const items = steps.map(({ state, title, isDone }) =>
    h(
      isDone ? 'li.done' : 'li',
      { 'aria-current': version.state === state && 'step' },
      h('i', null, isDone && icon('check')),
      title,
    ),
  );
  return h('ol.steps', null, items);
}

/**
 * @param {Rollout} rollout
 * @param {Guard | undefined} guard Undefined if the canary has no error budget.
 */
function canaryCard(rollout, guard) {
  const included = rollout.include && t('and {values}', { values: rollout.include.slice(0, maxListed).join(', ') });
  return card(
    { title: t('Canary'), description: t('Since {time}.', { time: formatTime(rollout.since) }) },
    h(
      'div.tiles',
      null,
      tile(t('Share by {name}', { name: rollout.by }), `${rollout.percent ?? 0}%`, included),
      guard && [
        burnTile(t('Error budget of {n}%', { n: rollout.error_budget }), guard.whole),
        burnTile(t('In the last 10 minutes'), guard.recent),
      ],
    ),
    !guard && notice('warn', t('It has no error budget, so only a person will roll it back.')),
  );
}

/**
 * Shows how many of the extra denials that its error budget allows a canary has made.
 * @param {string} label
 * @param {Burn} burn
 */
function burnTile(label, { extra_denials: extra, allowed_denials: allowed, requests }) {
  const note = t('extra denials, of those allowed in {n} requests', { n: formatNumber(requests) });
  return tile(label, `${formatNumber(extra)} / ${formatNumber(allowed)}`, [bar(extra, allowed), note]);
}

/**
 * @param {ShadowResults} results
 * @param {number} enforced The number of the version that the shadow is compared with.
 */
function shadowCard(results, enforced) {
  return card(
    {
      title: t('Shadow results'),
      description: t('How it would have answered live traffic, against version {n}.', { n: enforced }),
    },
    results.compared
      ? shadowTiles(results)
      : emptyState('overview', t('No requests yet'), t('Each one is compared as it comes.')),
    results.limits.length > 0 &&
      h(
        'div.columns',
        null,
        differenceTable(results.limits, [t('Limit'), (row) => code(row.limit)]),
        differenceTable(results.keys.slice(0, maxListed), [
          t('Key'),
          (row) => [code(row.key), h('small', null, row.limit)],
        ]),
      ),
  );
}

/** @param {ShadowResults} results */
function shadowTiles({ compared, skipped, newly_denied: denied, newly_admitted: admitted }) {
  /** @param {number} count */
  const shareOfRequests = (count) => t('{share} of requests', { share: formatPercent(count, compared) });
  return h(
    'div.tiles',
    null,
    tile(t('Compared'), formatNumber(compared), skipped > 0 && t('{n} more were not', { n: formatNumber(skipped) })),
    tile(t('Newly denied'), formatNumber(denied), shareOfRequests(denied), denied ? 'bad' : ''),
    tile(t('Newly admitted'), formatNumber(admitted), shareOfRequests(admitted)),
  );
}

/**
 * @template {Difference} Row
 * @param {Row[]} rows
 * @param {Column<Row>} nameColumn The first column, which names the limit or the key.
 */
function differenceTable(rows, nameColumn) {
  return table(rows, [
    nameColumn,
    [t('Newly denied'), (row) => formatNumber(row.newly_denied), 'number'],
    [t('Newly admitted'), (row) => formatNumber(row.newly_admitted), 'number'],
  ]);
}
