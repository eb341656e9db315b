import { get, post } from '../api.js';
import { h } from '../dom.js';
import { t } from '../language.js';
import { button, card, code, heading, live, notice, table, time } from '../ui.js';
import { reviewWords, stateBadge, versionLink } from '../words.js';

const pageSize = 20;
const mostLimits = 200;

/** @param {{file?: string}} status */
export const fileNotice = ({ file }) => file && notice('info', t('The file {file} is the source of truth. Edit it there, and the node loads it.', { file }));

/** @param {AbortSignal} signal */
export function policy(signal) {
  let limit = pageSize;
  let enforced;
  async function load() {
    const [status, { versions }] = await Promise.all([get('policy/status'), get('policy/versions', { limit })]);
    if (enforced?.version !== status.version) {
      const { source, keys, version } = await get('policy');
      enforced = { version, limits: (await post('policy/validate', { source, keys })).limits };
    }
    return { file: status.file, versions, enforced };
  }
  function older() {
    limit = Math.min(5 * limit, 1000);
    view.refresh();
  }
  const view = live(signal, load, ({ file, versions }) => [
    fileNotice({ file }),
    card({ title: t('Versions'), about: t('Each is approved by a second person, and can be tried in shadow and in a canary first.') },
      table(versions, [
        [t('Version'), (v) => versionLink(v.version), 'tight'], [t('State'), (v) => stateBadge(v.state)], [t('Reason'), (v) => v.reason],
        [t('Author'), (v) => [v.author, h('small', null, reviewWords(v.review))]], [t('Proposed'), (v) => time(v.created_at)],
      ]),
      versions.length === limit && limit < 1000 && h('div.actions', null, button(t('Show older'), older))),
    card({ title: t('Limits in force'), about: versionLink(enforced.version) },
      table(enforced.limits.slice(0, mostLimits), [[t('Limit'), (l) => [code(l.name), h('small', null, l.algorithm)], 'tight'], [t('Allows'), (l) => [l.worst_case, h('small', null, l.applies_to)]]]),
      enforced.limits.length > mostLimits && h('p.quiet', null, t('{n} more are in the version’s file.', { n: enforced.limits.length - mostLimits }))),
  ]);
  return [heading(t('Policy'), t('What is enforced, and every change to it.'), h('a.button.primary', { href: '#/policy/edit' }, t('Edit the policy'))), view];
}
