import { fill, h } from './dom.js';
import { t } from './language.js';
import { failure, field, toast } from './ui.js';

/** @typedef {import('./dom.js').Child} Child */

/** @param {string} title @param {...Child} children @returns {HTMLDialogElement} */
export function open(title, ...children) {
  const dialog = h('dialog', { 'aria-labelledby': 'dialog-title', onclose: () => dialog.remove() }, h('h2', { id: 'dialog-title' }, title), children);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Asks before a change. A refusal shows in the dialog, which keeps what was typed.
 * @param {{title: string, about?: Child, fields?: Child, verb: string, danger?: boolean, done: string,
 *   act: (form: FormData) => Promise<any>, then: (answer: any) => void}} question */
export function ask({ title, about, fields, verb, danger, done, act, then }) {
  const trouble = h('div.stack');
  const submit = h(danger ? 'button.danger.solid' : 'button.primary', { type: 'submit' }, verb);
  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      const answer = await act(new FormData(event.target));
      dialog.close();
      toast(done, 'good');
      for (const warning of answer.warnings ?? []) toast(warning, 'warn');
      then(answer);
    } catch (error) {
      fill(trouble, failure(error));
      submit.disabled = false;
      submit.focus();
    }
  }
  const dialog = open(title, h('form.stack', { onsubmit }, about && h('p', null, about), fields, trouble,
    h('div.actions', null, h('button', { type: 'button', onclick: () => dialog.close() }, t('Cancel')), submit)));
}

/** @param {boolean} [required] */
export const reasonField = (required = true) =>
  field(required ? t('Reason') : t('Reason (optional)'), h('input', { name: 'reason', required, maxlength: 600, autocomplete: 'off' }), t('It goes in the audit log.'));

/** A box to tick for each budget that a change starts afresh. @param {string[]} names */
export const acknowledgeFields = (names) => names.map((name) => h('label.check', null,
  h('input', { type: 'checkbox', name: 'acknowledge', value: name, required: true }),
  t('Budget {name} starts afresh, and what callers have used is forgotten.', { name })));
