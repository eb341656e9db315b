import { currentCaller, get, post } from '../api.js';
import { acknowledgedBudgets, acknowledgeFields, confirmAction, reasonField, reasonOf } from '../dialog.js';
import { changeList, textDiff } from '../diff.js';
import { h, setContent } from '../dom.js';
import { createEditor } from '../editor.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { badge, button, card, errorNotice, heading, notice } from '../ui.js';
import { policyFileNotice } from './policy.js';

/** @import { FleetStatus, Validation, VersionWithSource } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */
/** @import { Diagnostic } from '../editor.js' */

/** @typedef {{source: string, base: number}} Draft A policy's text, and the version that it was written against. */

// The draft is validated once the user has not typed for this long.
const debounceMs = 300;
const maxListedProblems = 50;

/**
 * Renders the policy editor, which validates the text as it is typed and proposes it as a new version.
 * The draft is kept in this tab's storage, so it outlasts a reload, and a token that stops working.
 * @param {AbortSignal} signal Makes the page ignore the responses that are still to come.
 * @param {string} subpath "edit" to start from the enforced version, or "edit/7" to start from version 7.
 * @returns {Child}
 */
export function editPage(signal, subpath) {
  const from = Number(subpath.split('/')[1]) || 0;
  async function load() {
    const [enforced, status, chosen] = await Promise.all([
      get('policy'),
      get('policy/status'),
      from ? get(`policy/versions/${from}`) : null,
    ]);
    return { from, enforced, status, original: chosen ?? enforced };
  }
  return [
    heading(t('Edit the policy'), t('A proposal denies no one until it is approved and promoted.')),
    liveView(signal, load, (data) => draftEditor(signal, data), { intervalMs: 0 }),
  ];
}

/**
 * Renders the editor, with the draft's problems, changes and diff around it.
 * @param {AbortSignal} signal
 * @param {object} data
 * @param {number} data.from The number of the version in the address, or 0 if there is none.
 * @param {VersionWithSource} data.enforced
 * @param {FleetStatus} data.status
 * @param {VersionWithSource} data.original The version that the draft starts from.
 * @returns {Child}
 */
function draftEditor(signal, { from, enforced, status, original }) {
  const storageKey = () => `weir-draft ${currentCaller().name} ${from}`;
  const stored = sessionStorage.getItem(storageKey());
  const originalBase = original.state === 'enforced' ? original.version : original.base;
  /** @type {Draft} */
  const draft = stored ? JSON.parse(stored) : { source: original.source, base: originalBase };
  /** @type {number | undefined} */
  let debounceTimer;

  const actions = h('div.actions');
  const problemList = h('div.stack', { id: 'problems', 'aria-live': 'polite' });
  const comparison = h('div.stack');
  const baseWarning = h('div.stack');
  const editor = createEditor(t('The policy, in YAML'), draft.source, (source) => {
    draft.source = source;
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(validate, debounceMs);
    saveDraft();
  });

  function isEdited() {
    // A text area turns CRLF into LF, which is not an edit.
    return draft.source !== original.source.replaceAll('\r\n', '\n') && draft.source !== original.source;
  }

  function saveDraft() {
    if (isEdited()) {
      sessionStorage.setItem(storageKey(), JSON.stringify(draft));
    } else {
      sessionStorage.removeItem(storageKey());
    }
  }

  /**
   * Returns why the draft cannot be proposed, or false if it can.
   * @param {Validation} validation
   */
  function whyNotProposable(validation) {
    if (status.file) {
      return t('A file is the source of truth.');
    }
    if (validation.errors.length > 0) {
      return t('Correct the errors first.');
    }
    return draft.source === enforced.source && t('Nothing has changed yet.');
  }

  /** @param {Validation} validation */
  function confirmProposal(validation) {
    const resetBudgets = validation.changes.flatMap((change) => change.budget_afresh || []);
    confirmAction({
      title: t('Propose this version'),
      description: t('Someone else must approve it. Meanwhile you can try it in shadow.'),
      fields: [acknowledgeFields(resetBudgets), reasonField()],
      submitLabel: t('Propose'),
      successMessage: t('Proposed.'),
      submit: (form) =>
        post('policy/versions', {
          ...draft,
          keys: original.keys,
          reason: reasonOf(form),
          acknowledge: acknowledgedBudgets(form),
        }),
      onDone(proposed) {
        sessionStorage.removeItem(storageKey());
        location.hash = `#/policy/${proposed.version}`;
      },
    });
  }

  function confirmDiscard() {
    confirmAction({
      title: t('Discard your changes?'),
      submitLabel: t('Discard'),
      danger: true,
      successMessage: t('Discarded.'),
      submit: async () => ({}),
      onDone() {
        sessionStorage.removeItem(storageKey());
        dispatchEvent(new CustomEvent('weir-redraw'));
      },
    });
  }

  /** Has the node validate the draft, and shows the result unless the text has changed in the meantime. */
  async function validate() {
    const { source } = draft;
    try {
      const validation = await post('policy/validate', { source, keys: original.keys });
      if (validation.base !== enforced.version) {
        enforced = await get('policy');
      }
      if (source === draft.source && !signal.aborted) {
        showValidation(validation);
      }
    } catch (error) {
      setContent(problemList, errorNotice(error));
    }
  }

  /** @param {Diagnostic} diagnostic */
  function problemButton(diagnostic) {
    return h(
      `button.problem.${diagnostic.tone}`,
      { type: 'button', onclick: () => editor.goTo(diagnostic) },
      h('b', null, t('Line {n}', { n: diagnostic.line })),
      h('span', null, diagnostic.message, h('small', null, diagnostic.suggestion)),
    );
  }

  /**
   * Warns that another version has been enforced since the draft was begun. Its button bases the draft on that version.
   * @param {Validation} validation
   */
  function outdatedBaseNotice(validation) {
    function rebase() {
      draft.base = enforced.version;
      saveDraft();
      showValidation(validation);
    }
    const text = t(
      'This was written against version {base}, and version {n} is now enforced. Check that the diff undoes no one’s change.',
      { base: draft.base, n: enforced.version },
    );
    return notice('warn', h('span', null, text), button(t('I have checked'), rebase));
  }

  /** @param {Validation} validation */
  function showValidation(validation) {
    const { errors, limits, changes } = validation;
    const diagnostics = diagnosticsOf(validation);
    editor.setDiagnostics(diagnostics);
    setContent(
      actions,
      errors.length ? badge(t('Errors: {n}', { n: errors.length }), 'bad') : badge(t('Valid'), 'good'),
      isEdited() && button(t('Discard'), confirmDiscard),
      button(t('Propose'), () => confirmProposal(validation), {
        role: 'editor',
        classes: 'primary',
        disabledReason: whyNotProposable(validation),
      }),
    );
    setContent(problemList, diagnostics.slice(0, maxListedProblems).map(problemButton));
    setContent(baseWarning, draft.base !== enforced.version && outdatedBaseNotice(validation));
    setContent(
      comparison,
      card(
        {
          title: t('What it changes'),
          description: t('Against version {n}, which is enforced.', { n: enforced.version }),
        },
        limits.length ? changeList(changes) : h('p.quiet', null, t('This shows once the errors are corrected.')),
      ),
      card({ title: t('Diff') }, textDiff(enforced.source, draft.source)),
    );
  }

  editor.addEventListener('keydown', (event) => {
    const proposeButton = actions.lastChild;
    if (event.key === 'Enter' && (event.ctrlKey || event.metaKey) && proposeButton instanceof HTMLElement) {
      proposeButton.click();
    }
  });
  validate();
  const editorCard = card({ title: t('The policy, in YAML'), actions }, editor, problemList);
  return [policyFileNotice(status.file), baseWarning, h('div.columns.wide-first', null, editorCard, comparison)];
}

/**
 * Returns the errors, and then the warnings.
 * @param {Validation} validation
 * @returns {Diagnostic[]}
 */
function diagnosticsOf({ errors, warnings }) {
  return [
    ...errors.map((fault) => /** @type {const} */ ({ ...fault, tone: 'bad' })),
    ...warnings.map((fault) => /** @type {const} */ ({ ...fault, tone: 'warn' })),
  ];
}
