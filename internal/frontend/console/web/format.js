// Formats numbers, times and attributes as text in the user's language, and parses attributes.

import { language, t } from './language.js';

const kibibyte = 1024;
const mebibyte = 1024 * kibibyte;

// A duration is shown in the first unit of which it has at least `min`, or else in milliseconds.
const durationUnits = [
  { unit: 'day', ms: 86_400_000, min: 2 },
  { unit: 'hour', ms: 3_600_000, min: 2 },
  { unit: 'minute', ms: 60_000, min: 2 },
  { unit: 'second', ms: 1000, min: 1 },
];

/**
 * Formats a number with grouped digits, as in "12,345".
 * @param {number} n
 * @param {number} [maxDecimals] By default, the number is rounded to an integer.
 * @returns {string}
 */
export function formatNumber(n, maxDecimals = 0) {
  return n.toLocaleString(language, { maximumFractionDigits: maxDecimals });
}

/**
 * Formats a number to three significant digits, or from 100 on as an integer: "0.123", "12.3", "12,345".
 * @param {number} n
 * @returns {string}
 */
export function formatRounded(n) {
  return Math.abs(n) >= 100 ? formatNumber(n) : n.toLocaleString(language, { maximumSignificantDigits: 3 });
}

/**
 * Formats a number in few characters, as in "12.3K".
 * @param {number} n
 * @returns {string}
 */
export function formatCompact(n) {
  return n.toLocaleString(language, { notation: 'compact', maximumSignificantDigits: 3 });
}

/**
 * Formats a part of a whole as a percentage with at most one decimal. A tiny part is "<0.1%", and 0 of 0 is "0%".
 * @param {number} part
 * @param {number} whole
 * @returns {string}
 */
export function formatPercent(part, whole) {
  if (part > 0 && part * 1000 < whole) {
    return '<0.1%';
  }
  return `${formatNumber((100 * part) / (whole || 1), 1)}%`;
}

/**
 * Formats a size in KiB, or from 1 MiB on in MiB.
 * @param {number} bytes
 * @returns {string}
 */
export function formatBytes(bytes) {
  return bytes < mebibyte ? `${formatRounded(bytes / kibibyte)} KiB` : `${formatRounded(bytes / mebibyte)} MiB`;
}

/**
 * Formats a duration in one unit, as in "1.5 sec" or "3 days".
 * @param {number} milliseconds
 * @returns {string}
 */
export function formatDuration(milliseconds) {
  const fitting = durationUnits.find(({ ms, min }) => milliseconds >= min * ms);
  const { unit, ms } = fitting ?? { unit: 'millisecond', ms: 1 };
  const maximumFractionDigits = unit === 'second' ? 1 : 0;
  return (milliseconds / ms).toLocaleString(language, { style: 'unit', unit, maximumFractionDigits });
}

/**
 * Formats a time in the browser's time zone, with the date unless that is today.
 * @param {string | number} time An RFC 3339 time, or milliseconds since the epoch.
 * @returns {string}
 */
export function formatTime(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const dateStyle = isToday ? undefined : 'medium';
  return date.toLocaleString(language, { dateStyle, timeStyle: 'medium', hourCycle: 'h23' });
}

/**
 * Writes each UTF-16 code unit of a character as a \uXXXX escape.
 * @param {string} character
 */
function unicodeEscape(character) {
  const units = character.split('');
  return units.map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`).join('');
}

/**
 * Returns the text unchanged, unless it has line ends or other invisible characters. It then returns a JSON string,
 * in quotes, with those characters escaped.
 * @param {string} text
 * @returns {string}
 */
export function escapeInvisible(text) {
  if (!/[\p{Cc}\p{Cf}]/u.test(text)) {
    return text;
  }
  return JSON.stringify(text).replace(/[\p{Cc}\p{Cf}]/gu, unicodeEscape);
}

/**
 * Formats an attribute as name=value, with the value in quotes where `parsePairs` needs them to read it back.
 * @param {string} name
 * @param {string} value
 * @returns {string}
 */
export function formatPair(name, value) {
  const isOneWord = /^[^\s"]+$/.test(value);
  return `${name}=${isOneWord ? escapeInvisible(value) : JSON.stringify(value)}`;
}

/**
 * Parses attributes such as `tenant=acme user="Ann Lee"`, in order. A name may repeat, and a value in quotes is a
 * JSON string. It throws an Error, with a message for the user, if any part of the text is not such a pair.
 * @param {string} text
 * @returns {[name: string, value: string][]}
 */
export function parsePairs(text) {
  /** @type {[string, string][]} */
  const pairs = [];

  /**
   * Collects a pair, and returns what is left of it in the text: nothing, unless its quoted value is not valid JSON.
   * @param {string} match
   * @param {string} name
   * @param {string} value
   */
  function consume(match, name, value) {
    try {
      pairs.push([name, value.startsWith('"') ? JSON.parse(value) : value]);
      return '';
    } catch {
      return match;
    }
  }

  const unparsed = text.replace(/([^\s=]+)\s*=\s*("(?:[^"\\]|\\.)*"|[^\s"]\S*)/g, consume).trim();
  if (unparsed) {
    const excerpt = unparsed.slice(0, 60);
    throw new Error(
      t('“{text}” is not like tenant=acme. Put a value with spaces in double quotes.', { text: excerpt }),
    );
  }
  return pairs;
}
