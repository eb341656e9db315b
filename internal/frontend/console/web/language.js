// The choice between English and Chinese, and the translation of texts.

import chinese from './zh.js';

/** @typedef {'en' | 'zh-CN'} Language */

const storageKey = 'weir-language';
const preferred = localStorage.getItem(storageKey) ?? navigator.language;

/**
 * The language in use: the user's stored choice, or else the browser's.
 * @type {Language}
 */
export let language = preferred.startsWith('zh') ? 'zh-CN' : 'en';

/**
 * Switches the language, stores the choice in this browser, and draws the console again.
 * @param {Language} next
 * @returns {void}
 */
export function setLanguage(next) {
  language = next;
  localStorage.setItem(storageKey, next);
  dispatchEvent(new CustomEvent('weir-redraw'));
}

/**
 * Translates a text into the language in use, and fills in its placeholders, such as {name}.
 * @param {string} english One string literal, written out at the call, where a Go test finds it and checks zh.js.
 * @param {Record<string, string | number | undefined>} [values] The value of each placeholder.
 * @returns {string}
 */
export const t = (english, values = {}) => {
  const template = (language === 'zh-CN' && chinese[english]) || english;
  return template.replace(/\{(\w+)\}/g, (_, name) => String(values[name]));
};
