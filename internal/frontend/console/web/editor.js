import { fill, h } from './dom.js';

/** @typedef {{line: number, column: number, message: string, suggestion: string, tone: string}} Problem */

// Beyond this many lines, painting them all would make typing lag. The list of problems still leads to each.
const mostPainted = 5000;

/** Colours keys and comments, and changes no character. @param {string} line */
const painted = (line) => line.split(/((?:^|\s)#.*$|[\w.-]+(?=:(?:\s|$)))/).map((part, i) => (i % 2 ? h(part.trim().startsWith('#') ? 'span.comment' : 'span.name', null, part) : part));

/** A plain text area, with its lines' numbers, colours and problems painted behind it.
 * @param {string} label @param {string} text @param {(text: string) => void} onChange
 * @returns {HTMLElement & {mark: (problems: Problem[]) => void, goTo: (problem: Problem) => void}} */
export function editor(label, text, onChange) {
  let problems = [];
  let rows = [];
  const backdrop = h('div.backdrop', { 'aria-hidden': 'true' });
  const area = h('textarea', {
    'aria-label': label, 'aria-describedby': 'problems', spellcheck: 'false', autocapitalize: 'off', autocomplete: 'off', wrap: 'off',
    oninput() {
      paint();
      onChange(area.value);
    },
    onkeydown(event) {
      if (event.key !== 'Enter' || event.isComposing || event.ctrlKey || event.metaKey) return;
      const line = area.value.slice(0, area.selectionStart).split('\n').at(-1);
      // Unlike setting the value, this can be undone.
      if (document.execCommand('insertText', false, `\n${' '.repeat(line.match(/^ *(- )?/)[0].length)}`)) event.preventDefault();
    },
  });
  const frame = h('div.editor', null, h('div', null, backdrop, area));

  function paint() {
    const lines = area.value.split('\n');
    if (frame.classList.toggle('plain', lines.length > mostPainted)) lines.length = 0;
    const kept = new Map(rows.map((row) => [row.key, row]));
    rows = lines.map((line, i) => {
      const problem = problems.find((p) => Math.min(p.line, lines.length) === i + 1);
      const key = JSON.stringify([line, problem]);
      const row = kept.get(key) ?? Object.assign(h(`div.${problem?.tone ?? ''}`, null, h('span.text', null, painted(line)), problem && h('em', null, problem.message)), { key });
      kept.delete(key);
      return row;
    });
    fill(backdrop, rows);
  }

  area.value = text;
  paint();
  return Object.assign(frame, {
    mark(next) {
      problems = next;
      area.setAttribute('aria-invalid', String(problems.some((p) => p.tone === 'bad')));
      paint();
    },
    goTo({ line, column }) {
      const at = area.value.split('\n').slice(0, line - 1).reduce((sum, before) => sum + before.length + 1, Math.max(column - 1, 0));
      area.setSelectionRange(at, at);
      area.focus();
      rows[line - 1]?.scrollIntoView({ block: 'center', inline: 'start' });
    },
  });
}
