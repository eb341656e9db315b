// The buttons that take a version through its review and rollout, and their dialogs.

import { currentCaller, get, hasRole, post } from '../api.js';
import { acknowledgedBudgets, acknowledgeFields, confirmAction, reasonField, reasonOf } from '../dialog.js';
import { changeList } from '../diff.js';
import { h } from '../dom.js';
import { field, formList, formText } from '../form.js';
import { t } from '../language.js';
import { button, errorMessage, notice, toast } from '../ui.js';

/** @import { Promotion, ReviewablePath, Rollback, Rollout, Version } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */

/**
 * @typedef {object} RolloutStatus The part of the fleet's status that decides what can be done with a version.
 * @property {number} enforced The number of the enforced version.
 * @property {Rollout} [rollout] The rollout that is under way, of any version.
 * @property {string} [file] The policy file, if that is the source of truth.
 */

/**
 * @typedef {object} ActionContext What each of a version's buttons needs.
 * @property {Version} version
 * @property {() => void} onDone Is called after each change.
 * @property {string | false | undefined} otherRollout If another version is being rolled out, a text that says so.
 */

/**
 * Creates the Reject and Approve buttons for a version or an exemption. They are disabled for its author, unless the
 * author is an admin, who must then give a reason.
 * @param {ReviewablePath} path The API path of what is reviewed.
 * @param {string} author
 * @param {() => void} onDone Is called after a review.
 * @param {string} [classes] More CSS classes for both buttons.
 * @returns {HTMLElement[]}
 */
export function reviewButtons(path, author, onDone, classes = '') {
  const isOwn = author === currentCaller().name;
  const disabledReason = isOwn && !hasRole('admin') && t('Someone other than its author must review it.');

  /**
   * @param {'approve' | 'reject'} verb
   * @param {string} label
   * @param {string} successMessage
   */
  function confirmReview(verb, label, successMessage) {
    const isBypass = isOwn && verb === 'approve';
    confirmAction({
      title: label,
      fields: [
        isBypass && notice('warn', t('It is your own, so the audit log will show this as a bypass.')),
        reasonField({ required: isOwn }),
      ],
      submitLabel: label,
      danger: verb === 'reject',
      successMessage,
      submit: (form) => post(`${path}/${verb}`, { reason: reasonOf(form), self_approve: isOwn }),
      onDone,
    });
  }

  const reject = () => confirmReview('reject', t('Reject'), t('Rejected.'));
  const approve = () => confirmReview('approve', t('Approve'), t('Approved.'));
  return [
    button(t('Reject'), reject, { role: 'approver', disabledReason, classes }),
    button(t('Approve'), approve, { role: 'approver', disabledReason, classes: `${classes}.primary` }),
  ];
}

/**
 * Creates the buttons for what can be done with a version next: review, promote or roll back. There are none if a file
 * is the source of truth, or if the version is rejected or is no longer based on the enforced one.
 * @param {Version} version
 * @param {RolloutStatus} status
 * @param {() => void} onDone Is called after each change.
 * @returns {Child}
 */
export function versionActions(version, status, onDone) {
  const { state, base, rollout, review } = version;
  const otherRollout =
    !rollout && status.rollout && t('Version {n} is being rolled out. End that first.', { n: status.rollout.version });
  const context = { version, onDone, otherRollout };

  if (status.file) {
    return null;
  }
  if (state === 'enforced') {
    const description = t('Version {n} is enforced again, on every node.', { n: base });
    return base > 0 && rollbackButton(context, t('Roll back'), description);
  }
  if (state === 'rejected' || base !== status.enforced) {
    return null;
  }
  return [
    rollout &&
      rollbackButton(
        context,
        state === 'canary' ? t('Roll back') : t('End the rollout'),
        t('Version {n} answers every request, and stays enforced.', { n: status.enforced }),
      ),
    !review && reviewButtons(`policy/versions/${version.version}`, version.author, onDone),
    !rollout && shadowButton(context),
    state !== 'scheduled' && [canaryButton(context), enforceButton(context)],
  ];
}

/**
 * Creates a button that asks the node what a rollback would change, and then has the user confirm that.
 * @param {ActionContext} context
 * @param {string} label
 * @param {string} description
 */
function rollbackButton({ version, onDone, otherRollout }, label, description) {
  /** @param {Rollback} plan */
  function confirmRollback({ changes, weakens }) {
    const warning =
      weakens &&
      t('It may let in callers who are kept out now, so it needs an admin: {why}.', { why: weakens.join('; ') });
    confirmAction({
      title: label,
      description,
      fields: [changeList(changes), warning && notice('warn', warning), reasonField({ required: false })],
      submitLabel: label,
      danger: true,
      successMessage: t('Done.'),
      submit: (form) => post('policy/rollback', { from: version.version, reason: reasonOf(form) }),
      onDone,
    });
  }
  function planRollback() {
    get('policy/rollback').then(confirmRollback, (error) => toast(errorMessage(error), 'warn'));
  }
  return button(label, planRollback, { role: 'editor', classes: 'danger', disabledReason: otherRollout });
}

/**
 * @param {Version} version
 * @param {Promotion} promotion
 */
function promote(version, promotion) {
  return post(`policy/versions/${version.version}/promote`, promotion);
}

/**
 * Creates a checkbox for each budget that a canary or the enforcement of the version would reset.
 * @param {Version} version
 */
function budgetFields(version) {
  return acknowledgeFields((version.unacknowledged ?? []).map((budget) => budget.limit));
}

/**
 * Returns why the version cannot go to a canary or be enforced now, or a falsy value if it can.
 * @param {ActionContext} context
 */
function whyNotEnforceable({ version, otherRollout }) {
  return version.review ? otherRollout : t('It must be approved first.');
}

/** @param {ActionContext} context */
function shadowButton({ version, onDone, otherRollout }) {
  const label = t('Start a shadow');
  function confirmShadow() {
    confirmAction({
      title: label,
      description: t('It is compared with live traffic, and denies no one.'),
      submitLabel: label,
      successMessage: t('It is in shadow.'),
      submit: () => promote(version, { to: 'shadow' }),
      onDone,
    });
  }
  return button(label, confirmShadow, { role: 'editor', disabledReason: otherRollout });
}

/** @param {ActionContext} context */
function canaryButton(context) {
  const { version, onDone } = context;
  const isInCanary = version.state === 'canary';
  const label = isInCanary ? t('Change the canary') : t('Start a canary');
  function confirmCanary() {
    confirmAction({
      title: label,
      description: t('It is enforced for a part of the callers.'),
      fields: [canaryFields(version.rollout), budgetFields(version)],
      submitLabel: label,
      successMessage: t('The canary runs.'),
      submit: (form) => promote(version, readCanary(form)),
      onDone,
    });
  }
  const classes = version.review && !isInCanary ? 'primary' : '';
  return button(label, confirmCanary, { role: 'editor', classes, disabledReason: whyNotEnforceable(context) });
}

/** @param {ActionContext} context */
function enforceButton(context) {
  const { version, onDone } = context;
  const label = t('Enforce');
  function confirmEnforce() {
    confirmAction({
      title: label,
      description: t('It answers every request, on every node.'),
      fields: budgetFields(version),
      submitLabel: label,
      successMessage: t('Done.'),
      submit: (form) => promote(version, { to: 'enforce', acknowledge: acknowledgedBudgets(form) }),
      onDone,
    });
  }
  const classes = version.state === 'canary' ? 'primary' : '';
  return button(label, confirmEnforce, { role: 'editor', classes, disabledReason: whyNotEnforceable(context) });
}

/**
 * Creates the fields of a canary, filled in from the version's canary if it has one, or else with defaults.
 * @param {Rollout | undefined} rollout
 */
function canaryFields(rollout) {
  const initial = rollout?.stage === 'canary' ? rollout : { by: 'tenant', percent: 10, error_budget: 1 };
  const text = { autocomplete: 'off' };
  const percentage = { autocomplete: 'off', type: 'number', min: 0, max: 100, step: 'any' };
  const hasBudget = rollout?.error_budget !== undefined;
  const byInput = h('input', { name: 'by', value: initial.by, ...text, required: true });
  const percentInput = h('input', { name: 'percent', value: initial.percent ?? 0, ...percentage, required: true });
  const includeInput = h('input', { name: 'include', value: rollout?.include?.join(', '), ...text });
  const budgetInput = h('input', { name: 'budget', value: initial.error_budget, ...percentage, required: hasBudget });
  return [
    h('div.pair', null, field(t('Attribute'), byInput), field(t('Percentage of its values'), percentInput)),
    field(
      t('Values to include'),
      includeInput,
      t('With commas between. They are in the canary whatever the percentage.'),
    ),
    field(
      t('Error budget, in percent'),
      budgetInput,
      t('If it newly denies more than this share of its requests, it is rolled back by itself.'),
    ),
  ];
}

/**
 * Reads the canary dialog's form.
 * @param {FormData} form
 * @returns {Promotion}
 */
function readCanary(form) {
  const budget = formText(form, 'budget');
  return {
    to: 'canary',
    by: formText(form, 'by').trim(),
    percent: Number(formText(form, 'percent')),
    include: formList(form, 'include'),
    error_budget: budget === '' ? undefined : Number(budget),
    acknowledge: acknowledgedBudgets(form),
  };
}
