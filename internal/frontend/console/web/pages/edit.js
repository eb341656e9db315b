import { caller, get, post } from '../api.js';
import { acknowledgeFields, ask, reasonField } from '../dialog.js';
import { changeList, textDiff } from '../diff.js';
import { fill, h } from '../dom.js';
import { editor } from '../editor.js';
import { t } from '../language.js';
import { badge, button, card, failure, heading, live, notice } from '../ui.js';
import { fileNotice } from './policy.js';

const typingPause = 300;

/** A draft outlasts a reload, and a token that stops working. */
const draftKey = (from) => `weir-draft ${caller.name} ${from}`;

/** @param {AbortSignal} signal @param {string} rest edit, and any version to start from */
export function edit(signal, rest) {
  const from = Number(rest.split('/')[1]) || 0;
  const load = () => Promise.all([get('policy'), get('policy/status'), from && get(`policy/versions/${from}`)]);
  return [
    heading(t('Edit the policy'), t('A proposal denies no one until it is approved and promoted.')),
    live(signal, load, ([enforced, status, start]) => workbench(signal, from, enforced, status, start || enforced), 0),
  ];
}

function workbench(signal, from, enforced, status, start) {
  const fresh = { source: start.source, base: start.state === 'enforced' ? start.version : start.base };
  const draft = JSON.parse(sessionStorage.getItem(draftKey(from))) ?? { ...fresh };
  const [actions, problemList, changes, warning] = [h('div.actions'), h('div.stack', { id: 'problems', 'aria-live': 'polite' }), h('div.stack'), h('div.stack')];
  let timer, checked;
  const area = editor(t('The policy, in YAML'), draft.source, (source) => {
    draft.source = source;
    clearTimeout(timer);
    timer = setTimeout(check, typingPause);
    save();
  });
  const isEdited = () => draft.source !== fresh.source.replaceAll('\r\n', '\n') && draft.source !== fresh.source;
  const save = () => (isEdited() ? sessionStorage.setItem(draftKey(from), JSON.stringify(draft)) : sessionStorage.removeItem(draftKey(from)));
  const obstacle = () => (status.file && t('A file is the source of truth.')) || (checked?.errors.length > 0 && t('Correct the errors first.')) || (draft.source === enforced.source && t('Nothing has changed yet.'));

  const propose = () => ask({
    title: t('Propose this version'), about: t('Someone else must approve it. Meanwhile you can try it in shadow.'), verb: t('Propose'), done: t('Proposed.'),
    fields: [acknowledgeFields(checked.changes.map((c) => c.budget_afresh).filter(Boolean)), reasonField()],
    act: (form) => post('policy/versions', { ...draft, keys: start.keys, reason: form.get('reason'), acknowledge: form.getAll('acknowledge') }),
    then(v) {
      sessionStorage.removeItem(draftKey(from));
      location.hash = `#/policy/${v.version}`;
    },
  });
  const discard = () => ask({
    title: t('Discard your changes?'), verb: t('Discard'), danger: true, done: t('Discarded.'), act: async () => ({}),
    then() {
      sessionStorage.removeItem(draftKey(from));
      dispatchEvent(new CustomEvent('weir-redraw'));
    },
  });
  function rebase() {
    draft.base = enforced.version;
    save();
    show();
  }

  async function check() {
    const { source } = draft;
    try {
      const answer = await post('policy/validate', { source, keys: start.keys });
      if (answer.base !== enforced.version) enforced = await get('policy');
      if (source !== draft.source || signal.aborted) return;
      checked = answer;
      show();
    } catch (error) {
      fill(problemList, failure(error));
    }
  }

  function show() {
    const problems = [...checked.errors.map((p) => ({ ...p, tone: 'bad' })), ...checked.warnings.map((p) => ({ ...p, tone: 'warn' }))];
    area.mark(problems);
    fill(actions, checked.errors.length ? badge(t('Errors: {n}', { n: checked.errors.length }), 'bad') : badge(t('Valid'), 'good'),
      isEdited() && button(t('Discard'), discard), button(t('Propose'), propose, { role: 'editor', kind: 'primary', unless: obstacle() }));
    fill(problemList, problems.slice(0, 50).map((p) =>
      h(`button.problem.${p.tone}`, { type: 'button', onclick: () => area.goTo(p) }, h('b', null, t('Line {n}', { n: p.line })), h('span', null, p.message, h('small', null, p.suggestion)))));
    fill(warning, draft.base !== enforced.version && notice('warn',
      h('span', null, t('This was written against version {base}, and version {n} is now enforced. Check that the diff undoes no one’s change.', { base: draft.base, n: enforced.version })),
      button(t('I have checked'), rebase)));
    fill(changes,
      card({ title: t('What it changes'), about: t('Against version {n}, which is enforced.', { n: enforced.version }) },
        checked.limits.length ? changeList(checked.changes) : h('p.quiet', null, t('This shows once the errors are corrected.'))),
      card({ title: t('Diff') }, textDiff(enforced.source, draft.source)));
  }

  area.addEventListener('keydown', (event) => event.key === 'Enter' && (event.ctrlKey || event.metaKey) && actions.lastChild?.click());
  check();
  return [fileNotice(status), warning, h('div.columns.wide-first', null, card({ title: t('The policy, in YAML'), actions }, area, problemList), changes)];
}
