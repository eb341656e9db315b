// Modal dialogs, and the fields that several of them share.

import { h, setContent } from './dom.js';
import { field, formText, submitListener } from './form.js';
import { t } from './language.js';
import { errorNotice, toast } from './ui.js';

/** @import { Child } from '../types/dom.js' */

/**
 * @template Result
 * @typedef {object} Action A change that the user confirms in a dialog.
 * @property {string} title
 * @property {Child} [description]
 * @property {Child} [fields] The form's controls.
 * @property {string} submitLabel
 * @property {boolean} [danger] Makes the submit button red.
 * @property {string} successMessage
 * @property {(form: FormData) => Promise<Result>} submit Makes the change, and rejects if that fails.
 * @property {(result: Result) => void} onDone Is called after a success, once the dialog has closed.
 */

/**
 * Opens a modal dialog and returns it. The dialog removes itself from the document when it closes.
 * @param {string} title
 * @param {...Child} children
 * @returns {HTMLDialogElement}
 */
export function openDialog(title, ...children) {
  const dialog = h('dialog', { 'aria-labelledby': 'dialog-title' }, h('h2', { id: 'dialog-title' }, title), children);
  dialog.addEventListener('close', () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Opens a dialog that asks the user to confirm a change, and returns at once. If the change succeeds, the dialog
 * closes, and toasts show the success message and any `warnings` in the result. If it fails, the dialog shows the error
 * and keeps what was typed.
 * @template {object} Result
 * @param {Action<Result>} action
 * @returns {void}
 */
export function confirmAction({ title, description, fields, submitLabel, danger, successMessage, submit, onDone }) {
  const errorArea = h('div.stack');
  const cancelButton = h('button', { type: 'button' }, t('Cancel'));
  const submitButton = h(danger ? 'button.danger.solid' : 'button.primary', { type: 'submit' }, submitLabel);

  const onsubmit = submitListener(async (values) => {
    submitButton.disabled = true;
    try {
      const result = await submit(values);
      dialog.close();
      toast(successMessage, 'good');
      const { warnings } = /** @type {{warnings?: string[]}} */ (result);
      for (const warning of warnings ?? []) {
        toast(warning, 'warn');
      }
      onDone(result);
    } catch (error) {
      setContent(errorArea, errorNotice(error));
      submitButton.disabled = false;
      submitButton.focus();
    }
  });

  const buttons = h('div.actions', null, cancelButton, submitButton);
  const form = h('form.stack', { onsubmit }, description && h('p', null, description), fields, errorArea, buttons);
  const dialog = openDialog(title, form);
  cancelButton.addEventListener('click', () => dialog.close());
}

/**
 * Creates the field for the reason of a change, which goes in the audit log. `reasonOf` reads it.
 * @param {{required?: boolean}} [options] The reason is required by default.
 * @returns {HTMLElement}
 */
export function reasonField({ required = true } = {}) {
  const input = h('input', { name: 'reason', required, maxlength: 600, autocomplete: 'off' });
  return field(required ? t('Reason') : t('Reason (optional)'), input, t('It goes in the audit log.'));
}

/**
 * Returns what was typed in the form's `reasonField`.
 * @param {FormData} form
 * @returns {string}
 */
export function reasonOf(form) {
  return formText(form, 'reason');
}

/**
 * Creates a required checkbox for each budget whose usage a change resets. `acknowledgedBudgets` reads them.
 * @param {string[]} budgets The budgets' names.
 * @returns {HTMLElement[]}
 */
export function acknowledgeFields(budgets) {
  return budgets.map((name) =>
    h(
      'label.check',
      null,
      h('input', { type: 'checkbox', name: 'acknowledge', value: name, required: true }),
      t('Budget {name} starts afresh, and what callers have used is forgotten.', { name }),
    ),
  );
}

/**
 * Returns the names of the budgets that are ticked in the form's `acknowledgeFields`.
 * @param {FormData} form
 * @returns {string[]}
 */
export function acknowledgedBudgets(form) {
  return form.getAll('acknowledge').map(String);
}
