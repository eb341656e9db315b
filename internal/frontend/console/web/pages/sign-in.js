import { isUnauthorized, signIn } from '../api.js';
import { h, setContent } from '../dom.js';
import { field, formText, submitListener } from '../form.js';
import { t } from '../language.js';
import { preferencePickers } from '../preferences.js';
import { errorMessage, logo, notice } from '../ui.js';

/**
 * Renders the form that asks for a token. If signing in fails, the form shows the error and stays.
 * @param {string | null | undefined} message Tells the user why they have to sign in.
 * @param {() => void} onSignedIn
 * @returns {HTMLElement}
 */
export function signInPage(message, onSignedIn) {
  const messageArea = h('div.stack', null, message && notice('warn', message));
  const onsubmit = submitListener(async (values) => {
    try {
      await signIn(formText(values, 'token').trim());
      onSignedIn();
    } catch (error) {
      const text = isUnauthorized(error) ? t('That token is wrong, or was revoked.') : errorMessage(error);
      setContent(messageArea, notice('bad', text));
    }
  });
  const help = h(
    'p.quiet',
    null,
    t('The first token is in this file on the node:'),
    h('code.line', null, 'weir-data/admin-token'),
    t('An admin makes one for each person:'),
    h('code.line', null, 'weir token create NAME --role editor'),
  );
  const form = h(
    'form.card.stack',
    { onsubmit },
    h('h1', null, t('Sign in')),
    field(
      t('Token'),
      h('input', { name: 'token', type: 'password', required: true, autocomplete: 'current-password' }),
    ),
    messageArea,
    h('button.primary', { type: 'submit' }, t('Sign in')),
    help,
  );
  return h('main.sign-in', null, logo(), form, preferencePickers());
}
