import { caller, get, may, post } from '../api.js';
import { acknowledgeFields, ask, reasonField } from '../dialog.js';
import { changeList } from '../diff.js';
import { h } from '../dom.js';
import { t } from '../language.js';
import { button, field, notice, toast } from '../ui.js';

/** Approve and Reject, for a version or an exemption. It takes a second person, or an admin who says why not.
 * @param {string} path @param {string} author @param {() => void} then @param {string} [kind] */
export function reviewButtons(path, author, then, kind = '') {
  const isOwn = author === caller.name;
  const unless = isOwn && !may('admin') && t('Someone other than its author must review it.');
  const review = (verb, title, done) => () => ask({
    title, verb: title, done, danger: verb === 'reject', then,
    fields: [isOwn && verb === 'approve' && notice('warn', t('It is your own, so the audit log will show this as a bypass.')), reasonField(isOwn)],
    act: (form) => post(`${path}/${verb}`, { reason: form.get('reason'), self_approve: isOwn }),
  });
  return [
    button(t('Reject'), review('reject', t('Reject'), t('Rejected.')), { role: 'approver', unless, kind }),
    button(t('Approve'), review('approve', t('Approve'), t('Approved.')), { role: 'approver', unless, kind: `${kind}.primary` }),
  ];
}

function canaryFields(rollout) {
  const input = (name, value, more) => h('input', { name, value, autocomplete: 'off', ...more });
  const percentage = { type: 'number', min: 0, max: 100, step: 'any' };
  const isNew = rollout?.stage !== 'canary';
  return [
    h('div.pair', null,
      field(t('Attribute'), input('by', isNew ? 'tenant' : rollout.by, { required: true })),
      field(t('Percentage of its values'), input('percent', isNew ? 10 : rollout.percent ?? 0, { ...percentage, required: true }))),
    field(t('Values to include'), input('include', rollout?.include?.join(', ')), t('With commas between. They are in the canary whatever the percentage.')),
    field(t('Error budget, in percent'), input('budget', isNew ? 1 : rollout.error_budget, { ...percentage, required: rollout?.error_budget !== undefined }),
      t('If it newly denies more than this share of its requests, it is rolled back by itself.')),
  ];
}

/** What can be done with a version next.
 * @param {any} v @param {{enforced: number, rollout?: any, file?: string}} status @param {() => void} then */
export function versionActions(v, status, then) {
  const path = `policy/versions/${v.version}`;
  const elsewhere = !v.rollout && status.rollout && t('Version {n} is being rolled out. End that first.', { n: status.rollout.version });
  const unapproved = !v.review && t('It must be approved first.');
  const promote = (label, question, body, options) => button(label, () => {
    const { fields, isShadow, ...words } = question();
    ask({
      title: label, verb: label, then, ...words, fields: [fields, !isShadow && acknowledgeFields((v.unacknowledged ?? []).map((a) => a.limit))],
      act: (form) => post(`${path}/promote`, { ...body(form), acknowledge: isShadow ? undefined : form.getAll('acknowledge') }),
    });
  }, { role: 'editor', ...options });
  const askToRollBack = (label, about, { changes, weakens }) => ask({
    title: label, verb: label, about, danger: true, done: t('Done.'), then,
    fields: [
      changeList(changes),
      weakens && notice('warn', t('It may let in callers who are kept out now, so it needs an admin: {why}.', { why: weakens.join('; ') })),
      reasonField(false),
    ],
    act: (form) => post('policy/rollback', { from: v.version, reason: form.get('reason') }),
  });
  const rollBack = (label, about) => button(label,
    () => get('policy/rollback').then((planned) => askToRollBack(label, about, planned), (error) => toast(error.message, 'warn')),
    { role: 'editor', kind: 'danger', unless: elsewhere });

  if (status.file) return null;
  if (v.state === 'enforced') return v.base > 0 && rollBack(t('Roll back'), t('Version {n} is enforced again, on every node.', { n: v.base }));
  if (v.state === 'rejected' || v.base !== status.enforced) return null;
  return [
    v.rollout && rollBack(v.state === 'canary' ? t('Roll back') : t('End the rollout'), t('Version {n} answers every request, and stays enforced.', { n: status.enforced })),
    !v.review && reviewButtons(path, v.author, then),
    !v.rollout && promote(t('Start a shadow'), () => ({ about: t('It is compared with live traffic, and denies no one.'), done: t('It is in shadow.'), isShadow: true }), () => ({ to: 'shadow' }), { unless: elsewhere }),
    v.state !== 'scheduled' && [
      promote(v.state === 'canary' ? t('Change the canary') : t('Start a canary'),
        () => ({ about: t('It is enforced for a part of the callers.'), fields: canaryFields(v.rollout), done: t('The canary runs.') }),
        (form) => ({
          to: 'canary', by: form.get('by').trim(), percent: Number(form.get('percent')), include: form.get('include').split(/[,，]/).map((value) => value.trim()).filter(Boolean),
          error_budget: form.get('budget') === '' ? undefined : Number(form.get('budget')),
        }), { unless: unapproved || elsewhere, kind: v.review && v.state !== 'canary' ? 'primary' : '' }),
      promote(t('Enforce'), () => ({ about: t('It answers every request, on every node.'), done: t('Done.') }), () => ({ to: 'enforce' }),
        { unless: unapproved || elsewhere, kind: v.state === 'canary' ? 'primary' : '' }),
    ],
  ];
}
