import { h } from './dom.js';
import { language, setLanguage, t } from './language.js';
import { select } from './ui.js';

const root = document.documentElement;
root.dataset.theme = localStorage.getItem('weir-theme') ?? 'auto';

export const brand = () => h('span.brand', null, h('img', { src: 'console/icon.svg', alt: '', width: 28, height: 28 }), 'Weir');

export const preferences = () => h('div.preferences', null,
  select({ name: 'language', 'aria-label': t('Language'), onchange: (event) => setLanguage(event.target.value) }, [['en', 'English'], ['zh-CN', '简体中文']], language),
  select({ name: 'theme', 'aria-label': t('Theme'), onchange: (event) => localStorage.setItem('weir-theme', (root.dataset.theme = event.target.value)) },
    [['auto', t('Auto')], ['light', t('Light')], ['dark', t('Dark')]], root.dataset.theme));
