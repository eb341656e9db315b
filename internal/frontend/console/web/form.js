// Forms: their controls, and the reading of what was entered.

import { h } from './dom.js';

/** @import { Child, Properties } from '../types/dom.js' */

/**
 * Returns a listener for a form's submit event. It keeps the browser from leaving the page, and calls the handler.
 * @param {(form: FormData) => void} handler Gets the form's values.
 * @returns {(event: SubmitEvent) => void}
 */
export function submitListener(handler) {
  return (event) => {
    event.preventDefault();
    handler(new FormData(/** @type {HTMLFormElement} */ (event.target)));
  };
}

/**
 * Returns the text of a form's field as it was typed, or '' if the form has no such field.
 * @param {FormData} form
 * @param {string} name
 * @returns {string}
 */
export function formText(form, name) {
  return String(form.get(name) ?? '');
}

/**
 * Returns the items of a field that holds a list with commas, which may be Chinese ones. Each item is trimmed, and
 * empty items are dropped.
 * @param {FormData} form
 * @param {string} name
 * @returns {string[]}
 */
export function formList(form, name) {
  return formText(form, name)
    .split(/[,，]/)
    .map((item) => item.trim())
    .filter(Boolean);
}

/**
 * Wraps a control in its label.
 * @param {Child} label
 * @param {HTMLElement} control
 * @param {Child} [hint] Small text under the control.
 * @returns {HTMLElement}
 */
export function field(label, control, hint) {
  return h('label.field', null, h('span', null, label), control, hint && h('small', null, hint));
}

/**
 * Creates a drop-down list.
 * @param {Properties} properties
 * @param {[value: string | number, label: string][]} options
 * @param {string | number} [selected] The value that is selected at first. By default, the first option's.
 * @param {(value: string) => void} [onChange] Gets each value that the user selects.
 * @returns {HTMLSelectElement}
 */
export function select(properties, options, selected, onChange) {
  const items = options.map(([value, label]) =>
    h('option', { value, selected: String(value) === String(selected) }, label),
  );
  const element = h('select', properties, items);
  element.addEventListener('change', () => onChange?.(element.value));
  return element;
}

/**
 * Creates a row of buttons of which exactly one is pressed at a time.
 * @param {string} label The group's name for screen readers.
 * @param {[value: string, text: string][]} options
 * @param {string} selected The value whose button is pressed at first.
 * @param {(value: string) => void} onSelect Gets the value of each button that the user presses.
 * @returns {HTMLElement}
 */
export function toggleGroup(label, options, selected, onSelect) {
  const group = h('div.choices', { role: 'group', 'aria-label': label });
  for (const [value, text] of options) {
    const toggle = h('button', { type: 'button', 'aria-pressed': String(value === selected) }, text);
    toggle.addEventListener('click', () => {
      for (const other of group.children) {
        other.setAttribute('aria-pressed', String(other === toggle));
      }
      onSelect(value);
    });
    group.append(toggle);
  }
  return group;
}
