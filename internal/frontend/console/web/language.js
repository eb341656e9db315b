import chinese from './zh.js';

/** @type {'en' | 'zh-CN'} */
export let language = (localStorage.getItem('weir-language') ?? navigator.language).startsWith('zh') ? 'zh-CN' : 'en';

/** @param {'en' | 'zh-CN'} next */
export function setLanguage(next) {
  localStorage.setItem('weir-language', (language = next));
  dispatchEvent(new CustomEvent('weir-redraw'));
}

/** Translates a text, which must be written out where it is used, for a test to find.
 * @param {string} english @param {Record<string, any>} [values] @returns {string} */
export const t = (english, values) => ((language === 'zh-CN' && chinese[english]) || english).replace(/\{(\w+)\}/g, (_, name) => values[name]);
