import { language, t } from './language.js';

/** @param {number} n @param {number} [digits] */
export const number = (n, digits = 0) => n.toLocaleString(language, { maximumFractionDigits: digits });

/** Three digits or so, whatever its size. @param {number} n */
export const rough = (n) => (Math.abs(n) >= 100 ? number(n) : n.toLocaleString(language, { maximumSignificantDigits: 3 }));

/** @param {number} n */
export const short = (n) => n.toLocaleString(language, { notation: 'compact', maximumSignificantDigits: 3 });

/** @param {number} part @param {number} whole */
export const share = (part, whole) => (part > 0 && part * 1000 < whole ? '<0.1%' : `${number((100 * part) / (whole || 1), 1)}%`);

/** @param {number} n */
export const bytes = (n) => (n < 1 << 20 ? `${rough(n / 1024)} KiB` : `${rough(n / (1 << 20))} MiB`);

const units = [['day', 864e5], ['hour', 36e5], ['minute', 6e4], ['second', 1e3], ['millisecond', 1]];

/** @param {number} milliseconds */
export function span(milliseconds) {
  const [unit, length] = units.find(([, length]) => milliseconds >= (length > 1e3 ? 2 * length : length)) ?? units.at(-1);
  return (milliseconds / length).toLocaleString(language, { style: 'unit', unit, maximumFractionDigits: unit === 'second' ? 1 : 0 });
}

/** In the browser's time zone, with the date unless it is today's. @param {string | number} time */
export function instant(time) {
  const date = new Date(time);
  const day = date.toDateString() === new Date().toDateString() ? {} : { dateStyle: 'medium' };
  return date.toLocaleString(language, { ...day, timeStyle: 'medium', hourCycle: 'h23' });
}

/** Quotes a text whose line ends or hidden characters would otherwise not show. @param {string} text */
export function visible(text) {
  if (!/[\p{Cc}\p{Cf}]/u.test(text)) return text;
  return JSON.stringify(text).replace(/[\p{Cc}\p{Cf}]/gu, (c) => c.split('').map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`).join(''));
}

/** @param {string} name @param {string} value @returns {string} what parsePairs reads */
export const pair = (name, value) => `${name}=${/^[^\s"]+$/.test(value) ? visible(value) : JSON.stringify(value)}`;

/** Reads name=value, name="a value" and so on. @param {string} text @returns {[string, string][]} */
export function parsePairs(text) {
  const pairs = [];
  const rest = text.replace(/([^\s=]+)\s*=\s*("(?:[^"\\]|\\.)*"|[^\s"]\S*)/g, (whole, name, value) => {
    try {
      pairs.push([name, value.startsWith('"') ? JSON.parse(value) : value]);
      return '';
    } catch {
      return whole;
    }
  });
  if (rest.trim()) throw new Error(t('“{text}” is not like tenant=acme. Put a value with spaces in double quotes.', { text: rest.trim().slice(0, 60) }));
  return pairs;
}
