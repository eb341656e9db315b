import { signIn } from '../api.js';
import { fill, h } from '../dom.js';
import { t } from '../language.js';
import { brand, preferences } from '../preferences.js';
import { field, notice } from '../ui.js';

/** @param {string | undefined} news @param {() => void} then */
export function signInPage(news, then) {
  const trouble = h('div.stack', null, news && notice('warn', news));
  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn(new FormData(event.target).get('token').trim());
      then();
    } catch (error) {
      fill(trouble, notice('bad', error.status === 401 ? t('That token is wrong, or was revoked.') : error.message));
    }
  }
  return h('main.sign-in', null, brand(),
    h('form.card.stack', { onsubmit }, h('h1', null, t('Sign in')),
      field(t('Token'), h('input', { name: 'token', type: 'password', required: true, autocomplete: 'current-password' })),
      trouble, h('button.primary', { type: 'submit' }, t('Sign in')),
      h('p.quiet', null, t('The first token is in this file on the node:'), h('code.line', null, 'weir-data/admin-token'),
        t('An admin makes one for each person:'), h('code.line', null, 'weir token create NAME --role editor'))),
    preferences());
}
