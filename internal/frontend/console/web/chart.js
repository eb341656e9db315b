// A time-series chart, drawn in SVG.

import { h, setContent, svg } from './dom.js';
import { formatCompact, formatRounded, formatTime } from './format.js';
import { language } from './language.js';

/** @import { Tone } from './ui.js' */

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {Tone} tone
 * @property {number[]} values One value for each of the plot's times.
 * @property {boolean} [isLine] Draws a line from the axis, and not an area stacked on the areas before it.
 */

/** @typedef {{at: number, text: string}} Mark A text at a time, in seconds since the epoch. */

/**
 * @typedef {object} Plot
 * @property {number[]} times Seconds since the epoch, ascending and evenly spaced.
 * @property {Series[]} series
 * @property {Mark[]} [marks] Events to draw as vertical lines, in order of time.
 */

/** @typedef {Series & {tops: number[], bottoms?: number[]}} Layer A series, stacked. A line has no bottoms. */

/** @typedef {HTMLElement & {show: (plot: Plot) => void}} Chart */

// These lengths are in pixels.
const margin = { left: 44, right: 8, top: 18, bottom: 24 };
const minTickSpacing = 90;
const minMarkLabelSpacing = 26;
const tooltipOffset = 10;

const secondsPerDay = 86400;
const tickStepsInMinutes = [1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440, 2880, 10080];

/**
 * Returns a round number that is at least n, for the top of the y axis.
 * @param {number} n
 */
function roundUp(n) {
  const scale = 10 ** Math.floor(Math.log10(n || 1));
  const factor = [1, 2, 3, 4, 6, 8].find((candidate) => candidate * scale >= n) ?? 10;
  return factor * scale;
}

/**
 * Returns the labels of the x axis, at times that are round by the local clock.
 * @param {number} start Seconds since the epoch.
 * @param {number} end Seconds since the epoch.
 * @param {number} maxTicks
 * @returns {Mark[]}
 */
function timeTicks(start, end, maxTicks) {
  const steps = tickStepsInMinutes.map((minutes) => 60 * minutes);
  const step = steps.find((seconds) => (end - start) / seconds <= maxTicks) ?? 30 * secondsPerDay;
  const zoneOffset = 60 * new Date().getTimezoneOffset();
  /** @type {Intl.DateTimeFormatOptions} */
  const style =
    step < secondsPerDay
      ? { hour: '2-digit', minute: '2-digit', hourCycle: 'h23' }
      : { month: 'short', day: 'numeric' };
  const first = Math.ceil((start - zoneOffset) / step) * step + zoneOffset;
  const ticks = [];
  for (let at = first; at <= end; at += step) {
    ticks.push({ at, text: new Date(1000 * at).toLocaleString(language, style) });
  }
  return ticks;
}

/**
 * Stacks each area of the plot on the areas before it.
 * @param {Plot} plot
 * @returns {Layer[]}
 */
function stack(plot) {
  let floor = plot.times.map(() => 0);
  return plot.series.map((series) => {
    if (series.isLine) {
      return { ...series, tops: series.values };
    }
    const bottoms = floor;
    floor = bottoms.map((bottom, i) => bottom + series.values[i]);
    return { ...series, bottoms, tops: floor };
  });
}

/**
 * Returns the name of a series, with a swatch of its colour.
 * @param {Series} series
 */
function legendKey(series) {
  return h(`span.key.${series.tone}`, null, series.name);
}

/**
 * Creates a chart of values over time, which is empty until its `show` method is given a plot. The chart follows the
 * width of its container. The pointer or the arrow keys move a cursor, whose tooltip has the values at that time.
 * @param {string} label The chart's name for screen readers.
 * @param {number} height In pixels.
 * @returns {Chart}
 */
export function createChart(label, height) {
  /** @type {Plot} */
  let plot = { times: [], series: [] };
  /** @type {number | null} The index in plot.times that the cursor is on. */
  let cursor = null;

  const picture = svg('svg', { height, 'aria-hidden': 'true' });
  const cursorLine = h('div.rule', { hidden: true });
  const tooltip = h('div.readout', { hidden: true, 'aria-live': 'polite' });
  const legend = h('div.legend');
  const frame = h('div.chart', { tabindex: 0, role: 'group', 'aria-label': label }, picture, cursorLine, tooltip);

  const plotWidth = () => frame.clientWidth - margin.left - margin.right;
  const lastIndex = () => plot.times.length - 1;
  const startTime = () => plot.times[0];
  const endTime = () => plot.times[lastIndex()];

  /**
   * Converts a time to pixels from the left edge.
   * @param {number} at
   */
  function x(at) {
    return margin.left + (plotWidth() * (at - startTime())) / (endTime() - startTime());
  }

  /** @param {number | null} index An index in plot.times, which is clamped, or null to hide the cursor. */
  function moveCursor(index) {
    cursor = index === null ? null : Math.max(0, Math.min(lastIndex(), index));
    cursorLine.hidden = cursor === null;
    tooltip.hidden = cursor === null;
    if (cursor !== null) {
      drawCursor(cursor);
    }
  }

  /** @param {number} index */
  function drawCursor(index) {
    const left = x(plot.times[index]);
    const rows = plot.series.map((series) => h('div', null, legendKey(series), formatRounded(series.values[index])));
    setContent(tooltip, h('b', null, formatTime(1000 * plot.times[index])), rows);
    cursorLine.style.left = `${left}px`;
    const isInRightHalf = left > frame.clientWidth / 2;
    const tooltipLeft = isInRightHalf ? left - tooltip.offsetWidth - tooltipOffset : left + tooltipOffset;
    tooltip.style.left = `${Math.max(0, tooltipLeft)}px`;
  }

  /**
   * @param {Layer} layer
   * @param {(value: number) => number} y Converts a value to pixels from the top edge.
   */
  function drawLayer({ tone, values, tops, bottoms }, y) {
    /** @param {number[]} heights */
    const toPoints = (heights) => heights.map((value, i) => `${x(plot.times[i]).toFixed(1)} ${y(value).toFixed(1)}`);
    // The edge is drawn only where the series is not zero, so that a quiet series hides no other.
    const edge = toPoints(tops).map((point, i) => {
      const isJoined = i > 0 && (values[i] || values[i - 1]);
      return (isJoined ? 'L' : 'M') + point;
    });
    const outline = bottoms && [...toPoints(tops), ...toPoints(bottoms).reverse()];
    return svg(
      'g',
      { class: tone },
      outline && svg('path', { class: 'area', d: `M${outline.join('L')}Z` }),
      svg('path', { class: 'edge', d: edge.join('') }),
    );
  }

  /** @param {number} axisY The position of the x axis, in pixels from the top edge. */
  function drawMarks(axisY) {
    const marks = (plot.marks ?? []).filter(({ at }) => at >= startTime() && at <= endTime());
    return marks.map(({ at, text }, i) => {
      const isCrowded = i + 1 < marks.length && x(marks[i + 1].at) - x(at) < minMarkLabelSpacing;
      return [
        svg('line', { class: 'mark', x1: x(at), x2: x(at), y1: margin.top - 4, y2: axisY }),
        !isCrowded && svg('text', { x: x(at), y: 10, 'text-anchor': 'middle' }, text),
      ];
    });
  }

  function draw() {
    if (plot.times.length === 0 || plotWidth() <= 0) {
      return;
    }
    const layers = stack(plot);
    const top = roundUp(Math.max(...layers.flatMap((layer) => layer.tops)));
    /** @param {number} value */
    const y = (value) => margin.top + (height - margin.top - margin.bottom) * (1 - value / top);
    const grid = [0, top / 2, top].map((value) => [
      svg('line', { x1: margin.left, x2: margin.left + plotWidth(), y1: y(value), y2: y(value) }),
      svg('text', { x: margin.left - 8, y: y(value) + 4, 'text-anchor': 'end' }, formatCompact(value)),
    ]);
    const ticks = timeTicks(startTime(), endTime(), plotWidth() / minTickSpacing)
      .filter(({ at }) => x(at) < frame.clientWidth - 20)
      .map(({ at, text }) => svg('text', { x: x(at), y: height - 6, 'text-anchor': 'middle' }, text));
    const shapes = layers.map((layer) => drawLayer(layer, y));
    setContent(picture, grid, ticks, shapes, drawMarks(y(0)));
    moveCursor(cursor);
  }

  /** @param {Plot} next */
  function show(next) {
    plot = next;
    setContent(legend, plot.series.map(legendKey));
    draw();
  }

  frame.addEventListener('pointermove', (event) => {
    const offset = event.clientX - frame.getBoundingClientRect().left - margin.left;
    moveCursor(Math.round((offset / plotWidth()) * lastIndex()));
  });
  frame.addEventListener('pointerleave', () => moveCursor(null));
  frame.addEventListener('blur', () => moveCursor(null));
  frame.addEventListener('keydown', (event) => {
    /** @type {Record<string, number | null | undefined>} */
    const indexByKey = {
      ArrowLeft: cursor === null ? lastIndex() : cursor - 1,
      ArrowRight: cursor === null ? lastIndex() : cursor + 1,
      Home: 0,
      End: lastIndex(),
      Escape: null,
    };
    const index = indexByKey[event.key];
    if (index === undefined) {
      return;
    }
    event.preventDefault();
    moveCursor(index);
  });
  new ResizeObserver(draw).observe(frame);
  return Object.assign(h('div.figure', null, frame, legend), { show });
}
