import { fill, h, svg } from './dom.js';
import { instant, rough, short } from './format.js';
import { language } from './language.js';

/** @typedef {{name: string, tone: string, values: number[], isLine?: boolean}} Series */
/** @typedef {{times: number[], series: Series[], marks?: {at: number, text: string}[]}} Plot times are in seconds */

const margin = { left: 44, right: 8, top: 18, bottom: 24 };

/** @param {number} n */
function roundUp(n) {
  const scale = 10 ** Math.floor(Math.log10(n || 1));
  return [1, 2, 3, 4, 6, 8, 10].find((top) => top * scale >= n) * scale;
}

/** @param {number[]} times @param {number} most @returns {[number, string][]} round times, by the local clock */
function timeTicks(times, most) {
  const step = [1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440, 2880, 10080].map((minutes) => 60 * minutes).find((s) => (times.at(-1) - times[0]) / s <= most) ?? 30 * 86400;
  const zone = 60 * new Date().getTimezoneOffset();
  const style = step < 86400 ? { hour: '2-digit', minute: '2-digit', hourCycle: 'h23' } : { month: 'short', day: 'numeric' };
  const ticks = [];
  for (let at = Math.ceil((times[0] - zone) / step) * step + zone; at <= times.at(-1); at += step) ticks.push([at, new Date(1000 * at).toLocaleString(language, style)]);
  return ticks;
}

/** A chart over time, in which areas stack. The pointer or the arrow keys read its figures.
 * @param {string} label @param {number} height @returns {HTMLElement & {show: (plot: Plot) => void}} */
export function chart(label, height) {
  /** @type {Plot} */
  let plot;
  let cursor = null;
  const picture = svg('svg', { height, 'aria-hidden': 'true' });
  const rule = h('div.rule', { hidden: true });
  const readout = h('div.readout', { hidden: true, 'aria-live': 'polite' });
  const legend = h('div.legend');
  const width = () => frame.clientWidth - margin.left - margin.right;
  const x = (at) => margin.left + (width() * (at - plot.times[0])) / (plot.times.at(-1) - plot.times[0]);

  function point(index) {
    cursor = index === null ? null : Math.max(0, Math.min(plot.times.length - 1, index));
    rule.hidden = readout.hidden = cursor === null;
    if (cursor === null) return;
    const left = x(plot.times[cursor]);
    fill(readout, h('b', null, instant(1000 * plot.times[cursor])), plot.series.map((s) => h('div', null, h(`span.key.${s.tone}`, null, s.name), rough(s.values[cursor]))));
    rule.style.left = `${left}px`;
    readout.style.left = `${Math.max(0, left > frame.clientWidth / 2 ? left - readout.offsetWidth - 10 : left + 10)}px`;
  }

  function draw() {
    if (!plot || width() <= 0) return;
    let floor = plot.times.map(() => 0);
    const layers = plot.series.map((s) => {
      const below = floor;
      return s.isLine ? { ...s, tops: s.values } : { ...s, below, tops: (floor = below.map((n, i) => n + s.values[i])) };
    });
    const top = roundUp(Math.max(...layers.flatMap((layer) => layer.tops)));
    const y = (n) => margin.top + (height - margin.top - margin.bottom) * (1 - n / top);
    const corners = (values) => values.map((n, i) => `${x(plot.times[i]).toFixed(1)} ${y(n).toFixed(1)}`);
    // An edge is drawn only where the series has something, so that a quiet one hides no other.
    const edge = ({ tops, values }) => corners(tops).map((corner, i) => (i > 0 && (values[i] || values[i - 1]) ? 'L' : 'M') + corner).join('');
    fill(picture,
      [0, top / 2, top].map((n) => [svg('line', { x1: margin.left, x2: margin.left + width(), y1: y(n), y2: y(n) }), svg('text', { x: margin.left - 8, y: y(n) + 4, 'text-anchor': 'end' }, short(n))]),
      timeTicks(plot.times, width() / 90).filter(([at]) => x(at) < frame.clientWidth - 20).map(([at, text]) => svg('text', { x: x(at), y: height - 6, 'text-anchor': 'middle' }, text)),
      layers.map((layer) => svg('g', { class: layer.tone },
        layer.below && svg('path', { class: 'area', d: `M${[...corners(layer.tops), ...corners(layer.below).reverse()].join('L')}Z` }),
        svg('path', { class: 'edge', d: edge(layer) }))),
      (plot.marks ?? []).filter(({ at }) => at >= plot.times[0] && at <= plot.times.at(-1)).map(({ at, text }, i, all) => [
        svg('line', { class: 'mark', x1: x(at), x2: x(at), y1: margin.top - 4, y2: y(0) }),
        !(x(all[i + 1]?.at) - x(at) < 26) && svg('text', { x: x(at), y: 10, 'text-anchor': 'middle' }, text)]));
    point(cursor);
  }

  const frame = h('div.chart', {
    tabindex: 0, role: 'group', 'aria-label': label,
    onpointermove: (event) => point(Math.round(((event.clientX - frame.getBoundingClientRect().left - margin.left) / width()) * (plot.times.length - 1))),
    onpointerleave: () => point(null),
    onblur: () => point(null),
    onkeydown(event) {
      const last = plot.times.length - 1;
      const next = { ArrowLeft: (cursor ?? last + 1) - 1, ArrowRight: (cursor ?? last) + 1, Home: 0, End: last, Escape: null }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      point(next);
    },
  }, picture, rule, readout);
  new ResizeObserver(draw).observe(frame);
  return Object.assign(h('div.figure', null, frame, legend), {
    show(next) {
      plot = next;
      fill(legend, plot.series.map((s) => h(`span.key.${s.tone}`, null, s.name)));
      draw();
    },
  });
}
