// The console's entry point: it signs the user in, draws the page that the address names, and handles the shortcuts.

import { currentCaller, isSignedIn, isUnauthorized, signIn, signOut } from './api.js';
import { openDialog } from './dialog.js';
import { findAll, h, setContent } from './dom.js';
import { language, t } from './language.js';
import { auditPage } from './pages/audit.js';
import { editPage } from './pages/edit.js';
import { exemptionsPage } from './pages/exemptions.js';
import { explainPage } from './pages/explain.js';
import { gatewayPage } from './pages/gateway.js';
import { nodesPage } from './pages/nodes.js';
import { overviewPage } from './pages/overview.js';
import { policyPage } from './pages/policy.js';
import { reportPage } from './pages/report.js';
import { signInPage } from './pages/sign-in.js';
import { versionPage } from './pages/version.js';
import { preferencePickers } from './preferences.js';
import { emptyState, errorMessage, heading, icon, logo } from './ui.js';

/** @import { Child } from '../types/dom.js' */
/** @import { IconName } from './ui.js' */

/**
 * Renders a page. The signal aborts when the user leaves the page, and the subpath is what follows #/name/ in the
 * address, decoded.
 * @typedef {(signal: AbortSignal, subpath: string) => Child} Page
 */

/**
 * @typedef {object} Section An entry of the navigation.
 * @property {IconName} name The first segment of the section's address, and the name of its icon.
 * @property {string} key The key that goes to the section when it is pressed after g.
 * @property {string} title
 * @property {Page} page
 */

const app = /** @type {HTMLElement} */ (document.getElementById('app'));

// Aborting this stops the polling of the page that is shown.
let pageController = new AbortController();

// The key that was pressed last, for the shortcuts of two keys.
let previousKey = '';

/**
 * Returns the sections, with their titles in the language in use.
 * @returns {Section[]}
 */
function sections() {
  return [
    { name: 'overview', key: 'o', title: t('Overview'), page: overviewPage },
    { name: 'explain', key: 'd', title: t('Explain'), page: explainPage },
    { name: 'policy', key: 'p', title: t('Policy'), page: routePolicy },
    { name: 'report', key: 'r', title: t('Reports'), page: reportPage },
    { name: 'exemptions', key: 'e', title: t('Exemptions'), page: exemptionsPage },
    { name: 'gateway', key: 'g', title: t('Gateway'), page: gatewayPage },
    { name: 'nodes', key: 'n', title: t('Nodes'), page: nodesPage },
    { name: 'audit', key: 'a', title: t('Audit log'), page: auditPage },
  ];
}

/**
 * Chooses among the pages under #/policy.
 * @type {Page}
 */
function routePolicy(signal, subpath) {
  if (!subpath) {
    return policyPage(signal);
  }
  return subpath.startsWith('edit') ? editPage(signal, subpath) : versionPage(signal, subpath);
}

/**
 * Decodes percent escapes, or returns the text unchanged if they are malformed.
 * @param {string} text
 */
function decodeLeniently(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/**
 * @param {Section | undefined} section Undefined if the address names no section.
 * @param {string} subpath
 * @returns {Child}
 */
function renderPage(section, subpath) {
  const noControlPlane = currentCaller().no_control_plane;
  if (noControlPlane) {
    return [
      heading(t('This node has no console')),
      emptyState('nodes', t('Open the console of its control plane'), noControlPlane),
    ];
  }
  if (!section) {
    return [heading(t('There is no such page')), h('a', { href: '#/' }, t('Overview'))];
  }
  return section.page(pageController.signal, subpath);
}

/** @param {Section | undefined} current */
function sidebar(current) {
  const caller = currentCaller();
  const links = sections().map(({ name, title }) =>
    h('a', { href: `#/${name}`, 'aria-current': name === current?.name && 'page' }, icon(name), title),
  );
  const shortcutsButton = h('button.link.keys', { type: 'button', onclick: showShortcuts }, t('Keyboard shortcuts'));
  const identity = h('div', null, h('b', null, caller.name), h('small', null, caller.role));
  const signOutButton = h('button.link', { type: 'button', onclick: () => signOut() }, t('Sign out'));
  return h(
    'aside',
    null,
    h('a', { href: '#/' }, logo()),
    h('nav', { 'aria-label': t('Pages') }, links),
    h('footer', null, preferencePickers(), shortcutsButton, h('div.caller', null, identity, signOutButton)),
  );
}

/**
 * Draws the whole console for the present address, or the sign-in page if no one is signed in.
 * @param {string | null} [signInMessage] Tells the user why they have to sign in.
 */
function draw(signInMessage) {
  pageController.abort();
  pageController = new AbortController();
  document.querySelector('dialog')?.close();
  document.documentElement.lang = language;
  if (!isSignedIn()) {
    document.title = 'Weir';
    app.replaceChildren(signInPage(signInMessage, draw));
    app.querySelector('input')?.focus();
    return;
  }
  const [, name, subpath] = location.hash.match(/^#\/([^/]*)\/?(.*)$/) ?? [];
  const section = sections().find((candidate) => candidate.name === (name || 'overview'));
  const main = h('main.stack', null, renderPage(section, decodeLeniently(subpath ?? '')));
  const focusHeading = () => main.querySelector('h1')?.focus();
  const skipButton = h('button.skip', { type: 'button', onclick: focusHeading }, t('Skip to the content'));
  document.title = `${section?.title ?? ''} · Weir`;
  setContent(app, h('div.shell', null, skipButton, sidebar(section), main));
}

/**
 * @param {string[]} keys
 * @param {string} description
 */
function shortcutRow(keys, description) {
  const keyCaps = keys.map((key) => h('kbd', null, key));
  return h('div', null, h('dt', null, keyCaps), h('dd', null, description));
}

function showShortcuts() {
  const list = h(
    'dl.shortcuts',
    null,
    sections().map(({ key, title }) => shortcutRow(['g', key], title)),
    shortcutRow(['/'], t('Explain a denial')),
    shortcutRow(['←', '→'], t('Read a chart')),
    shortcutRow(['Ctrl', 'Enter'], t('Propose, in the editor')),
  );
  const closeButton = h('button', { type: 'button' }, t('Close'));
  const dialog = openDialog(t('Keyboard shortcuts'), list, h('div.actions', null, closeButton));
  closeButton.addEventListener('click', () => dialog.close());
}

/** @param {KeyboardEvent} event */
function handleShortcut(event) {
  const isTyping = event.target instanceof Element && event.target.closest('input, textarea, select, dialog');
  if (!isSignedIn() || event.ctrlKey || event.metaKey || event.altKey || isTyping) {
    return;
  }
  const section = previousKey === 'g' && sections().find(({ key }) => key === event.key);
  previousKey = section ? '' : event.key;
  if (section) {
    location.hash = `#/${section.name}`;
  } else if (event.key === '?') {
    showShortcuts();
  } else if (event.key === '/' && location.hash.startsWith('#/explain')) {
    app.querySelector('main')?.querySelector('input')?.select();
  } else if (event.key === '/') {
    location.hash = '#/explain';
  } else {
    return;
  }
  event.preventDefault();
}

/**
 * Signs in with the token stored for this tab, or else with one that a link brought as #token=…, and draws the console.
 * A link's token is removed from the address, and never replaces someone who is signed in.
 */
async function start() {
  const linkToken = location.hash.match(/^#token=(.+)$/)?.[1];
  if (linkToken) {
    history.replaceState(null, '', '#/');
  }
  /** @type {string | undefined} */
  let signInMessage;
  /** @param {unknown} error */
  function noteFailure(error) {
    signInMessage = isUnauthorized(error) ? t('Your token no longer works. Sign in again.') : errorMessage(error);
  }
  if (!isSignedIn()) {
    await signIn().catch(noteFailure);
  }
  if (!isSignedIn() && linkToken) {
    await signIn(decodeLeniently(linkToken)).catch(noteFailure);
  }
  draw(signInMessage);
}

/** Draws the page at the new address, and moves the scroll position and the focus as a page load would. */
function handleNavigation() {
  if (location.hash.startsWith('#token=')) {
    start();
    return;
  }
  draw();
  scrollTo(0, 0);
  const focusTarget = findAll(app, 'main [autofocus]').at(0) ?? findAll(app, 'main h1').at(0);
  focusTarget?.focus({ preventScroll: true });
  app.querySelector('nav [aria-current]')?.scrollIntoView({ block: 'nearest', inline: 'center' });
}

addEventListener('keydown', handleShortcut);
addEventListener('weir-redraw', (event) => draw(event.detail));
addEventListener('hashchange', handleNavigation);
start();
