import { currentCaller, get, post } from '../api.js';
import { confirmAction, reasonField, reasonOf } from '../dialog.js';
import { h } from '../dom.js';
import { field, formText, select } from '../form.js';
import { formatBytes, formatDuration, formatNumber, formatRounded, formatTime } from '../format.js';
import { stateBadge } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { badge, button, card, emptyCard, gauge, heading, notice, table } from '../ui.js';
import { isReporting } from './nodes.js';

/** @import { Force, ForceState, Gateway, Queue, Route, Upstream } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */
/** @import { Column } from '../ui.js' */

/**
 * A route or an upstream, with its status on each node that has it.
 * @template Status
 * @typedef {{name: string, perNode: Status[]}} Group
 */

/**
 * @typedef {object} GatewayData
 * @property {Gateway[]} gateways One for each reporting node that runs a gateway.
 * @property {Queue[]} queues One for each route that has a queue.
 * @property {Force[]} forces
 * @property {boolean} hasLocalGateway Whether the node that serves the console runs a gateway.
 */

/**
 * @typedef {object} ActionContext What the page's buttons need.
 * @property {Force[]} forces The forces that hold now.
 * @property {() => void} onDone Is called after each change.
 * @property {string | false} disabledReason Why caches and queues cannot be changed from this node, if they cannot.
 */

/**
 * Renders the breakers, routes, caches and queues of all the fleet's gateways, with buttons to force, purge and pause.
 * @param {AbortSignal} signal Stops the page's polling.
 * @returns {Child}
 */
export function gatewayPage(signal) {
  const view = liveView(signal, load, render);

  /**
   * @param {GatewayData} data
   * @returns {Child}
   */
  function render({ gateways, queues, forces, hasLocalGateway }) {
    if (!gateways.length) {
      return emptyCard(
        'gateway',
        t('No node runs a gateway'),
        t('A gateway puts limits, breakers, a cache and queues in front of any HTTP backend.'),
        h('code.line', null, 'weir serve --gateway gateway.yaml'),
      );
    }
    const upstreams = groupByName(gateways.flatMap((gateway) => gateway.upstreams ?? []));
    const routes = groupByName(gateways.flatMap((gateway) => gateway.routes ?? []));
    const cachedRoutes = routes.filter((route) => route.perNode.some((status) => status.has_cache));
    const isRedisDown = gateways.some((gateway) => gateway.shared_cache === 'down');
    const disabledReason = !hasLocalGateway && t('This node runs no gateway. Use the weir command on one that does.');
    const context = { forces, onDone: view.refresh, disabledReason };
    return [
      isRedisDown && notice('bad', t('The cache’s Redis is down, so each node has only its own memory.')),
      upstreamCard(upstreams, context),
      routeCard(routes, context),
      cacheCard(cachedRoutes, context),
      queueCard(queues, context),
    ];
  }

  return [heading(t('Gateway'), t('Breakers, caches and queues. Counts are since each node started.')), view];
}

/**
 * Collects the gateways from the nodes' last reports. The node that serves the console is asked directly, so that a
 * change made here shows at once.
 * @returns {Promise<GatewayData>}
 */
async function load() {
  const [{ nodes }, { forces }] = await Promise.all([get('nodes'), get('forces')]);
  const reports = nodes
    .filter(isReporting)
    .flatMap(({ name, detail }) => (detail?.gateway ? [{ name, gateway: detail.gateway, queues: detail.queues }] : []));
  const local = reports.find((report) => report.name === currentCaller().node);
  if (local) {
    const [gateway, { queues }] = await Promise.all([get('gateway'), get('queues')]);
    local.gateway = gateway;
    local.queues = queues;
  }
  // Several nodes may report the same queue. The local node comes last, so its fresh status wins.
  const allQueues = [...reports, local].flatMap((report) => report?.queues ?? []);
  const queueByRoute = new Map(allQueues.map((queue) => [queue.route, queue]));
  return {
    gateways: reports.map((report) => report.gateway),
    queues: [...queueByRoute.values()],
    forces,
    hasLocalGateway: Boolean(local),
  };
}

/**
 * @template {{name: string}} Status
 * @param {Status[]} statuses
 * @returns {Group<Status>[]}
 */
function groupByName(statuses) {
  const groups = Map.groupBy(statuses, (status) => status.name);
  return [...groups].map(([name, perNode]) => ({ name, perNode }));
}

/**
 * Adds up a count over the nodes. A count that is missing is 0.
 * @template Status
 * @param {Group<Status>} group
 * @param {(status: Status) => number | undefined} count
 */
function total(group, count) {
  return group.perNode.reduce((sum, status) => sum + (count(status) ?? 0), 0);
}

/**
 * Counts a route's responses from one source, on all nodes.
 * @param {Group<Route>} route
 * @param {string} source A value of the Weir-Source header.
 */
function responsesFrom(route, source) {
  return total(route, (status) => status.answers[source]);
}

/**
 * Creates the button that forces an upstream or a route into a state. If a force holds, the button ends it, and a badge
 * says whose it is.
 * @param {'upstream' | 'route'} kind
 * @param {string} name
 * @param {[state: ForceState, label: string][]} states The states to offer.
 * @param {ActionContext} context
 */
function forceControls(kind, name, states, { forces, onDone }) {
  function confirmForce() {
    const durationSelect = select({ name: 'seconds' }, [
      [600, t('10 min')],
      [3600, t('1 hour')],
      [21600, t('6 hours')],
    ]);
    confirmAction({
      title: t('Force {name}', { name }),
      description: t('It holds on every node, and ends by itself.'),
      fields: [field(t('State'), select({ name: 'state' }, states)), field(t('Lasts'), durationSelect), reasonField()],
      submitLabel: t('Force'),
      danger: true,
      successMessage: t('Done.'),
      submit: (form) =>
        post('forces', {
          [kind]: name,
          reason: reasonOf(form),
          state: /** @type {ForceState} */ (formText(form, 'state')),
          seconds: Number(formText(form, 'seconds')),
        }),
      onDone,
    });
  }

  function confirmEnd() {
    confirmAction({
      title: t('End the force on {name}', { name }),
      fields: reasonField({ required: false }),
      submitLabel: t('End the force'),
      successMessage: t('Done.'),
      submit: (form) => post('forces', { [kind]: name, reason: reasonOf(form), state: 'auto' }),
      onDone,
    });
  }

  const force = forces.find((candidate) => candidate[kind] === name);
  if (!force) {
    return h('div.actions', null, button(t('Force'), confirmForce, { role: 'editor', classes: 'small' }));
  }
  return h(
    'div.actions',
    null,
    badge(t('Forced by {name} until {time}', { name: force.author, time: formatTime(force.expires) }), 'warn'),
    button(t('End the force'), confirmEnd, { role: 'editor', classes: 'small' }),
  );
}

/**
 * @param {Group<Upstream>[]} upstreams
 * @param {ActionContext} context
 */
function upstreamCard(upstreams, context) {
  /** @type {[ForceState, string][]} */
  const states = [
    ['open', t('Open: send it nothing')],
    ['closed', t('Closed: send it everything')],
  ];
  const content = table(upstreams, [
    [t('Upstream'), (upstream) => h('b', null, upstream.name)],
    [t('Breaker'), breakerStates],
    [t('In flight'), (upstream) => formatNumber(total(upstream, (status) => status.in_flight)), 'number'],
    [t('Adaptive limit'), (upstream) => total(upstream, (status) => status.limit) || '–', 'number'],
    ['', (upstream) => forceControls('upstream', upstream.name, states, context)],
  ]);
  return card({ title: t('Upstreams and breakers') }, content);
}

/**
 * Shows each state that an upstream's breaker is in, and in a fleet also on how many nodes.
 * @param {Group<Upstream>} upstream
 */
function breakerStates({ perNode }) {
  const byState = Map.groupBy(perNode, (status) => status.breaker);
  return [...byState].map(([state, nodes]) => [stateBadge(state), perNode.length > 1 && ` × ${nodes.length} `]);
}

/**
 * @param {Group<Route>[]} routes
 * @param {ActionContext} context
 */
function routeCard(routes, context) {
  /** @type {[ForceState, string][]} */
  const states = [['degraded', t('Degraded: answer from fallbacks')]];
  /** @type {(title: string, source: string) => Column<Group<Route>>} */
  const sourceColumn = (title, source) => [title, (route) => formatNumber(responsesFrom(route, source)), 'number'];
  const content = table(routes, [
    [t('Route'), (route) => [h('b', null, route.name), h('small', null, route.perNode[0].upstream)]],
    sourceColumn(t('Origin'), 'origin'),
    sourceColumn(t('Cache'), 'cache'),
    sourceColumn(t('Queue'), 'queue'),
    sourceColumn(t('Stale copy'), 'stale'),
    sourceColumn(t('Backup'), 'backup'),
    sourceColumn(t('Static'), 'static'),
    sourceColumn(t('Error'), 'error'),
    ['', (route) => forceControls('route', route.name, states, context)],
  ]);
  return card({ title: t('Routes'), description: t('Where their answers came from.') }, content);
}

/**
 * @param {Group<Route>[]} routes The routes that have a cache.
 * @param {ActionContext} context
 */
function cacheCard(routes, context) {
  const header = { title: t('Caches') };
  if (!routes.length) {
    return card(header, h('p.quiet', null, t('No route has a cache.')));
  }
  const content = table(routes, [
    [t('Route'), (route) => h('b', null, route.name)],
    [t('Hits'), hitRate, 'number'],
    [t('In memory'), (route) => formatBytes(total(route, (status) => status.cached_bytes)), 'number'],
    [t('Owed deletes'), (route) => formatNumber(total(route, (status) => status.owed_deletes)), 'number'],
    ['', (route) => h('div.actions', null, purgeButton(route.name, context))],
  ]);
  return card(header, content);
}

/** @param {Group<Route>} route */
function hitRate(route) {
  const hits = responsesFrom(route, 'cache') + responsesFrom(route, 'stale');
  return gauge(hits, hits + responsesFrom(route, 'origin'), 'accent');
}

/**
 * @param {string} route
 * @param {ActionContext} context
 */
function purgeButton(route, { onDone, disabledReason }) {
  function confirmPurge() {
    const pathInput = h('input', { name: 'path', placeholder: '/products/1', autocomplete: 'off' });
    confirmAction({
      title: t('Purge the cache of {name}', { name: route }),
      description: t('Nodes that share this one’s Redis lose their copies too.'),
      fields: [
        field(t('Path (optional)'), pathInput, t('Leave it empty for the whole route.')),
        reasonField({ required: false }),
      ],
      submitLabel: t('Purge'),
      danger: true,
      successMessage: t('Done.'),
      submit(form) {
        const path = formText(form, 'path').trim();
        return post('gateway/purge', { route, paths: path ? [path] : [], reason: reasonOf(form) });
      },
      onDone,
    });
  }
  return button(t('Purge'), confirmPurge, { role: 'editor', classes: 'small', disabledReason });
}

/**
 * @param {Queue[]} queues
 * @param {ActionContext} context
 */
function queueCard(queues, context) {
  const header = { title: t('Queues') };
  if (!queues.length) {
    return card(header, h('p.quiet', null, t('No route has a queue.')));
  }
  const content = table(queues, [
    [t('Route'), (queue) => h('b', null, queue.route)],
    [t('State'), (queue) => [stateBadge(queue.state), queue.error && h('small', null, queue.error)]],
    [t('Depth'), (queue) => `${formatNumber(queue.depth)} / ${formatNumber(queue.max_depth)}`, 'number'],
    [t('Oldest'), (queue) => (queue.depth ? formatDuration(queue.oldest_ms) : '–'), 'number'],
    [t('A second'), (queue) => formatRounded(queue.per_second), 'number'],
    [t('Dead'), (queue) => h(queue.dead ? 'b.bad' : 'span', null, formatNumber(queue.dead)), 'number'],
    ['', (queue) => h('div.actions', null, pauseButton(queue, context))],
  ]);
  return card(header, content);
}

/**
 * Creates the button that pauses a queue, or resumes it if it is paused.
 * @param {Queue} queue
 * @param {ActionContext} context
 */
function pauseButton(queue, { onDone, disabledReason }) {
  const label = queue.pause ? t('Resume') : t('Pause');
  const verb = queue.pause ? 'resume' : 'pause';
  function confirmToggle() {
    confirmAction({
      title: `${label} ${queue.route}`,
      description: t('A paused queue goes on accepting requests, and delivers none.'),
      fields: reasonField({ required: false }),
      submitLabel: label,
      successMessage: t('Done.'),
      submit: (form) => post(`queues/${encodeURIComponent(queue.route)}/${verb}`, { reason: reasonOf(form) }),
      onDone,
    });
  }
  return button(label, confirmToggle, { role: 'editor', classes: 'small', disabledReason });
}
