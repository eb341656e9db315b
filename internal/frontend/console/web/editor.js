// The policy editor: a plain text area over a backdrop that has the line numbers, the colours and the problems.

import { h, setContent } from './dom.js';

/** @import { Fault } from '../types/api.js' */

/** @typedef {Fault & {tone: 'bad' | 'warn'}} Diagnostic An error (bad) or a warning (warn) at a place in the text. */

/**
 * @typedef {object} EditorMethods
 * @property {(diagnostics: Diagnostic[]) => void} setDiagnostics Replaces the problems that are marked in the text.
 * @property {(diagnostic: Diagnostic) => void} goTo Moves the caret to a problem, and scrolls it into view.
 */

// Beyond this many lines the backdrop is left empty, since painting it would make typing lag.
// The list of problems still leads to each problem.
const maxPaintedLines = 5000;

const commentOrKey = /((?:^|\s)#.*$|[\w.-]+(?=:(?:\s|$)))/;

/**
 * Colours the keys and the comment in a line of YAML, and changes no character.
 * @param {string} line
 */
function highlight(line) {
  // Splitting by a pattern with one group puts the matches at the odd indexes.
  return line.split(commentOrKey).map((part, i) => {
    if (i % 2 === 0) {
      return part;
    }
    return h(part.trim().startsWith('#') ? 'span.comment' : 'span.name', null, part);
  });
}

/**
 * @param {string} line
 * @param {Diagnostic} [diagnostic]
 */
function backdropRow(line, diagnostic) {
  return h(
    `div.${diagnostic?.tone ?? ''}`,
    null,
    h('span.text', null, highlight(line)),
    diagnostic && h('em', null, diagnostic.message),
  );
}

/**
 * Makes Enter indent the new line to where the content of the current line starts, after any "- ".
 * @param {HTMLTextAreaElement} textarea
 * @param {KeyboardEvent} event
 */
function indentOnEnter(textarea, event) {
  if (event.key !== 'Enter' || event.isComposing || event.ctrlKey || event.metaKey) {
    return;
  }
  const beforeCaret = textarea.value.slice(0, textarea.selectionStart);
  const line = beforeCaret.slice(beforeCaret.lastIndexOf('\n') + 1);
  const indent = line.match(/^ *(- )?/)?.[0].length ?? 0;
  // The user can undo what execCommand inserts, but not a change to the value.
  const isInserted = document.execCommand('insertText', false, `\n${' '.repeat(indent)}`);
  if (isInserted) {
    event.preventDefault();
  }
}

/**
 * Creates an editor for YAML. For screen readers, the page's element with the id "problems" describes it.
 * @param {string} label The editor's name for screen readers.
 * @param {string} text The text to start with.
 * @param {(text: string) => void} onChange Gets the whole text after each edit.
 * @returns {HTMLElement & EditorMethods}
 */
export function createEditor(label, text, onChange) {
  /** @type {Diagnostic[]} */
  let diagnostics = [];
  /** @type {{key: string, element: HTMLElement}[]} The backdrop's rows. Rows with the same key look the same. */
  let rows = [];

  const backdrop = h('div.backdrop', { 'aria-hidden': 'true' });
  const textarea = h('textarea', {
    'aria-label': label,
    'aria-describedby': 'problems',
    spellcheck: 'false',
    autocapitalize: 'off',
    autocomplete: 'off',
    wrap: 'off',
  });
  const frame = h('div.editor', null, h('div', null, backdrop, textarea));

  /** Brings the backdrop up to date, and reuses the rows that have not changed. */
  function paint() {
    const allLines = textarea.value.split('\n');
    const isTooLong = allLines.length > maxPaintedLines;
    frame.classList.toggle('plain', isTooLong);
    const lines = isTooLong ? [] : allLines;
    const reusable = new Map(rows.map((row) => [row.key, row]));
    rows = lines.map((line, i) => {
      // A problem beyond the end of the text goes on the last line.
      const diagnostic = diagnostics.find((other) => Math.min(other.line, lines.length) === i + 1);
      const key = JSON.stringify([line, diagnostic]);
      const row = reusable.get(key) ?? { key, element: backdropRow(line, diagnostic) };
      reusable.delete(key);
      return row;
    });
    const elements = rows.map((row) => row.element);
    setContent(backdrop, elements);
  }

  /** @param {Diagnostic[]} next */
  function setDiagnostics(next) {
    diagnostics = next;
    const hasError = diagnostics.some((diagnostic) => diagnostic.tone === 'bad');
    textarea.setAttribute('aria-invalid', String(hasError));
    paint();
  }

  /** @param {Diagnostic} diagnostic */
  function goTo({ line, column }) {
    const linesAbove = textarea.value.split('\n').slice(0, line - 1);
    const lineStart = linesAbove.reduce((sum, above) => sum + above.length + 1, 0);
    const offset = lineStart + Math.max(column - 1, 0);
    textarea.setSelectionRange(offset, offset);
    textarea.focus();
    rows[line - 1]?.element.scrollIntoView({ block: 'center', inline: 'start' });
  }

  textarea.addEventListener('input', () => {
    paint();
    onChange(textarea.value);
  });
  textarea.addEventListener('keydown', (event) => indentOnEnter(textarea, event));
  textarea.value = text;
  paint();
  return Object.assign(frame, { setDiagnostics, goTo });
}
