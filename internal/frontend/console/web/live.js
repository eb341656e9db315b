// A part of a page that loads its own data, and polls for changes.

import { h, setContent } from './dom.js';
import { t } from './language.js';
import { errorMessage, notice } from './ui.js';

/** @import { Child } from '../types/dom.js' */

/** @typedef {HTMLElement & {refresh: () => Promise<void>}} LiveView `refresh` loads now, and never rejects. */

// How often a hidden tab checks whether it has become visible.
const hiddenCheckMs = 500;

/**
 * Reports whether the user has selected text in the element, which a redraw would unselect.
 * @param {Element} element
 */
function hasSelection(element) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && element.contains(selection.anchorNode);
}

/**
 * Returns an element at once, which shows a progress bar until its data has loaded, and then keeps itself up to date.
 * It renders again only if the data's JSON has changed and no text in it is selected. If a load fails, it shows the
 * error above the last good content. It does not poll while the tab is hidden.
 * @template Data
 * @param {AbortSignal} signal Stops the polling.
 * @param {() => Promise<Data>} load
 * @param {(data: Data) => Child} render
 * @param {{intervalMs?: number}} [options] The pause between loads, by default 3 seconds. 0 turns polling off.
 * @returns {LiveView}
 */
export function liveView(signal, load, render, { intervalMs = 3000 } = {}) {
  const errorArea = h('div.stack');
  const content = h('div.stack', null, h('div.loading', { role: 'progressbar', 'aria-label': t('Loading') }));
  /** @type {string | undefined} */
  let renderedJSON;
  /** @type {number | undefined} */
  let timer;
  // Loads may overlap, and only the one that started last counts.
  let latestLoad = 0;

  async function refresh() {
    latestLoad++;
    const thisLoad = latestLoad;
    clearTimeout(timer);
    try {
      const data = await load();
      if (thisLoad !== latestLoad || signal.aborted) {
        return;
      }
      if (JSON.stringify(data) !== renderedJSON && !hasSelection(content)) {
        setContent(content, render(data));
        renderedJSON = JSON.stringify(data);
      }
      setContent(errorArea);
    } catch (error) {
      if (thisLoad !== latestLoad) {
        return;
      }
      if (renderedJSON === undefined) {
        setContent(content);
      }
      const staleWarning = renderedJSON && ` ${t('What is below may be out of date.')}`;
      setContent(errorArea, notice('bad', errorMessage(error), staleWarning));
    }
    if (intervalMs) {
      timer = setTimeout(poll, intervalMs);
    }
  }

  function poll() {
    if (signal.aborted) {
      return;
    }
    if (document.hidden) {
      timer = setTimeout(poll, hiddenCheckMs);
    } else {
      refresh();
    }
  }

  refresh();
  return Object.assign(h('div.stack', null, errorArea, content), { refresh });
}
