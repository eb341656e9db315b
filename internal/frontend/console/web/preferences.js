// The pickers of the language and the theme. Importing this module applies the stored theme.

import { h } from './dom.js';
import { select } from './form.js';
import { language, setLanguage, t } from './language.js';

/** @import { Language } from './language.js' */

const themeKey = 'weir-theme';
const root = document.documentElement;
root.dataset.theme = localStorage.getItem(themeKey) ?? 'auto';

/** @param {string} theme */
function setTheme(theme) {
  root.dataset.theme = theme;
  localStorage.setItem(themeKey, theme);
}

/**
 * Creates the pickers of the language and the theme. A choice applies at once, and is stored in this browser.
 * @returns {HTMLElement}
 */
export function preferencePickers() {
  const languagePicker = select(
    { name: 'language', 'aria-label': t('Language') },
    [
      ['en', 'English'],
      ['zh-CN', '简体中文'],
    ],
    language,
    (value) => setLanguage(/** @type {Language} */ (value)),
  );
  const themePicker = select(
    { name: 'theme', 'aria-label': t('Theme') },
    [
      ['auto', t('Auto')],
      ['light', t('Light')],
      ['dark', t('Dark')],
    ],
    root.dataset.theme,
    setTheme,
  );
  return h('div.preferences', null, languagePicker, themePicker);
}
