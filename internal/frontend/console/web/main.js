import { caller, signIn, signOut } from './api.js';
import { open } from './dialog.js';
import { fill, h } from './dom.js';
import { language, t } from './language.js';
import { audit } from './pages/audit.js';
import { edit } from './pages/edit.js';
import { exemptions } from './pages/exemptions.js';
import { explain } from './pages/explain.js';
import { gateway } from './pages/gateway.js';
import { nodes } from './pages/nodes.js';
import { overview } from './pages/overview.js';
import { policy } from './pages/policy.js';
import { report } from './pages/report.js';
import { signInPage } from './pages/sign-in.js';
import { version } from './pages/version.js';
import { brand, preferences } from './preferences.js';
import { empty, heading, icon } from './ui.js';

/** Each page takes a signal that ends when it is left, and the rest of its address. */
const sections = () => [
  { name: 'overview', key: 'o', title: t('Overview'), page: overview },
  { name: 'explain', key: 'd', title: t('Explain'), page: explain },
  { name: 'policy', key: 'p', title: t('Policy'), page: (signal, rest) => (!rest ? policy : rest.startsWith('edit') ? edit : version)(signal, rest) },
  { name: 'report', key: 'r', title: t('Reports'), page: report },
  { name: 'exemptions', key: 'e', title: t('Exemptions'), page: exemptions },
  { name: 'gateway', key: 'g', title: t('Gateway'), page: gateway },
  { name: 'nodes', key: 'n', title: t('Nodes'), page: nodes },
  { name: 'audit', key: 'a', title: t('Audit log'), page: audit },
];

let visit = new AbortController();

/** @param {string} text */
function unescaped(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function pageOf(section, rest) {
  if (caller.no_control_plane) {
    return [heading(t('This node has no console')), empty('nodes', t('Open the console of its control plane'), caller.no_control_plane)];
  }
  return section?.page(visit.signal, rest) ?? [heading(t('There is no such page')), h('a', { href: '#/' }, t('Overview'))];
}

/** @param {string} [news] why someone has to sign in */
function draw(news) {
  visit.abort();
  visit = new AbortController();
  document.querySelector('dialog')?.close();
  document.documentElement.lang = language;
  const app = document.getElementById('app');
  if (!caller) {
    document.title = 'Weir';
    app.replaceChildren(signInPage(news, draw));
    app.querySelector('input').focus();
    return;
  }
  const [, name, rest] = location.hash.match(/^#\/([^/]*)\/?(.*)$/) ?? [];
  const section = sections().find((s) => s.name === (name || 'overview'));
  const main = h('main.stack', null, pageOf(section, unescaped(rest ?? '')));
  document.title = `${section?.title ?? ''} · Weir`;
  fill(app, h('div.shell', null,
    h('button.skip', { type: 'button', onclick: () => main.querySelector('h1').focus() }, t('Skip to the content')),
    h('aside', null, h('a', { href: '#/' }, brand()),
      h('nav', { 'aria-label': t('Pages') }, sections().map((s) => h('a', { href: `#/${s.name}`, 'aria-current': s.name === section?.name && 'page' }, icon(s.name), s.title))),
      h('footer', null, preferences(), h('button.link.keys', { type: 'button', onclick: showKeys }, t('Keyboard shortcuts')),
        h('div.caller', null, h('div', null, h('b', null, caller.name), h('small', null, caller.role)), h('button.link', { type: 'button', onclick: () => signOut() }, t('Sign out'))))),
    main));
}

function showKeys() {
  const row = (keys, what) => h('div', null, h('dt', null, keys.map((key) => h('kbd', null, key))), h('dd', null, what));
  const dialog = open(t('Keyboard shortcuts'),
    h('dl.shortcuts', null, sections().map((s) => row(['g', s.key], s.title)), row(['/'], t('Explain a denial')), row(['←', '→'], t('Read a chart')), row(['Ctrl', 'Enter'], t('Propose, in the editor'))),
    h('div.actions', null, h('button', { type: 'button', onclick: () => dialog.close() }, t('Close'))));
}

let lastKey = '';
addEventListener('keydown', (event) => {
  if (!caller || event.ctrlKey || event.metaKey || event.altKey || event.target.closest?.('input, textarea, select, dialog')) return;
  const section = lastKey === 'g' && sections().find((s) => s.key === event.key);
  lastKey = section ? '' : event.key;
  if (section) location.hash = `#/${section.name}`;
  else if (event.key === '?') showKeys();
  else if (event.key === '/' && location.hash.startsWith('#/explain')) document.querySelector('main input').select();
  else if (event.key === '/') location.hash = '#/explain';
  else return;
  event.preventDefault();
});

/** A link may bring a token, which then leaves the address. It never replaces someone who is signed in. */
async function start() {
  const offered = location.hash.match(/^#token=(.+)$/)?.[1];
  if (offered) history.replaceState(null, '', '#/');
  let trouble;
  for (const token of [undefined, offered ? unescaped(offered) : null]) {
    if (!caller) await signIn(token).catch((error) => (trouble = error.status === 401 ? t('Your token no longer works. Sign in again.') : error.message));
  }
  draw(trouble);
}

addEventListener('weir-redraw', (event) => draw(event.detail));
addEventListener('hashchange', () => {
  if (location.hash.startsWith('#token=')) return start();
  draw();
  scrollTo(0, 0);
  (document.querySelector('main [autofocus]') ?? document.querySelector('main h1'))?.focus({ preventScroll: true });
  document.querySelector('nav [aria-current]')?.scrollIntoView({ block: 'nearest', inline: 'center' });
});
start();
