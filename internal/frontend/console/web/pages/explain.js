import { get, post } from '../api.js';
import { confirmAction, reasonField, reasonOf } from '../dialog.js';
import { h, setContent } from '../dom.js';
import { submitListener } from '../form.js';
import { formatDuration, formatNumber, formatPair, formatTime, parsePairs } from '../format.js';
import { explainHref, versionLink } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import {
  badge,
  button,
  card,
  code,
  emptyState,
  errorNotice,
  factList,
  heading,
  notice,
  table,
  timestamp,
} from '../ui.js';

/** @import { Attributes, Denial, Explanation, LimitVerdict, ResetRequest } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */

// An id may come with its header's name before it, and with attributes after it.
const idAndAttributes = /^(?:[^=]*:)?\s*([^\s=:]+)(?:\s+([^\s=]+\s*=.*))?$/s;

/**
 * Renders a search that explains a past denial by its id, or what a caller with some attributes would be told now.
 * What the user types stays out of the address and the browser's history, since it may hold an API key.
 * @param {AbortSignal} signal Makes the page ignore the responses that are still to come.
 * @param {string} query The text to search for at first. With '', the page lists the latest denials.
 * @returns {Child}
 */
export function explainPage(signal, query) {
  const input = h('input', {
    name: 'query',
    type: 'search',
    value: query,
    autofocus: !query,
    autocomplete: 'off',
    spellcheck: 'false',
    'aria-label': t('A denial’s id, or attributes'),
    placeholder: t('A denial’s id, or attributes like tenant=acme path=/search'),
  });
  const result = h('div.stack');

  function search() {
    try {
      const { id, attributes } = parseQuery(input.value.trim());
      if (id) {
        setContent(result, denialView(signal, id, attributes));
      } else {
        setContent(
          result,
          hasAny(attributes) && currentDecisionView(signal, attributes),
          latestDenialsView(signal, attributes),
        );
      }
    } catch (error) {
      setContent(result, errorNotice(error));
    }
  }

  search();
  const submitButton = h('button.primary', { type: 'submit' }, t('Explain'));
  return [
    heading(t('Explain'), t('Why a request was denied on any node, or what a caller would be told now.')),
    h('form.search', { role: 'search', onsubmit: submitListener(search) }, input, submitButton),
    result,
  ];
}

/**
 * Splits a query into a denial's id, which is '' if there is none, and attributes. It throws if they are malformed.
 * @param {string} text
 * @returns {{id: string, attributes: Attributes}}
 */
function parseQuery(text) {
  const match = text.match(idAndAttributes);
  if (match) {
    return { id: match[1], attributes: Object.fromEntries(parsePairs(match[2] ?? '')) };
  }
  if (text.includes('=')) {
    return { id: '', attributes: Object.fromEntries(parsePairs(text)) };
  }
  return { id: text, attributes: {} };
}

/** @param {Attributes} attributes */
function hasAny(attributes) {
  return Object.keys(attributes).length > 0;
}

/**
 * Explains a past denial.
 * @param {AbortSignal} signal
 * @param {string} id
 * @param {Attributes} guess If it has any attributes, the node says whether they give the key that was denied.
 */
function denialView(signal, id, guess) {
  // Dots are dropped, since the browser would resolve "." or ".." as a segment of the path.
  const segment = encodeURIComponent(id.replaceAll('.', '') || '-');
  const load = () =>
    hasAny(guess) ? post(`denials/${segment}/confirm`, { attributes: guess }) : get(`denials/${segment}`);
  const view = liveView(signal, load, render, { intervalMs: 0 });

  /**
   * @param {Denial} denial
   * @returns {Child}
   */
  function render(denial) {
    const attributes = denial.confirmation?.matches ? guess : undefined;
    const canReset = denial.reason === 'limit_exceeded' && denial.key;
    const actions = [
      markButton(denial, attributes, view.refresh),
      canReset && resetButton(denial, { denial: denial.id, attributes }, view.refresh),
    ];
    return decisionCard(denial, t('Denied'), actions, denialNotices(denial));
  }

  return view;
}

/**
 * Returns the notices that say how much is known of a denial, and whether someone has marked it as wrong.
 * @param {Denial} denial
 */
function denialNotices(denial) {
  const { confirmation, marked_wrong: mark } = denial;
  const notices = [];
  if (confirmation?.matches) {
    notices.push(notice('info', t('Confirmed: it was for {key}.', { key: confirmation.key })));
  } else if (confirmation) {
    notices.push(notice('warn', t('It was not for {key}.', { key: confirmation.key })));
  }
  if (denial.from_id) {
    notices.push(
      notice('info', t('That is read from the id. The denial has no record, so its numbers are not known.')),
    );
  }
  if (denial.from_id && !denial.key && denial.keyed_by) {
    const example = denial.keyed_by.map((name) => `${name}=…`).join(' ');
    notices.push(notice('info', t('To see whether it was for a key, type that after the id: {example}', { example })));
  }
  if (denial.like) {
    const n = formatNumber((denial.alike ?? 0) + 1);
    const text = t(
      'It was one of {n} like denials that share a record. The numbers and attributes are those of one a moment before.',
      { n },
    );
    notices.push(notice('info', text));
  }
  if (mark) {
    const values = { name: mark.by, time: formatTime(mark.at), reason: mark.reason };
    notices.push(notice('warn', t('{name} marked it as wrong at {time}: {reason}', values)));
  }
  return notices;
}

/**
 * Shows what a request with the attributes would be told now. Asking charges nothing.
 * @param {AbortSignal} signal
 * @param {Attributes} attributes
 */
function currentDecisionView(signal, attributes) {
  const view = liveView(signal, () => post('explain', { attributes }), render, { intervalMs: 0 });

  /**
   * @param {Explanation} decision
   * @returns {Child}
   */
  function render(decision) {
    const title = decision.allowed ? t('Would be allowed now') : t('Would be denied now');
    const canReset = decision.reason === 'limit_exceeded';
    const actions = [canReset && resetButton(decision, { limit: decision.limit, attributes }, view.refresh)];
    const unread = Object.keys(attributes).filter((name) => !Object.hasOwn(decision.attributes, name));
    const warning =
      unread.length > 0 && notice('warn', t('The policy does not read {names}.', { names: unread.join(', ') }));
    return decisionCard(decision, title, actions, warning);
  }

  return view;
}

/**
 * Lists the latest denials of the callers with the attributes, or of everyone if there are no attributes.
 * @param {AbortSignal} signal
 * @param {Attributes} attributes
 */
function latestDenialsView(signal, attributes) {
  const view = liveView(signal, () => post('denials/search', { attributes }), render, { intervalMs: 0 });

  /**
   * @param {{denials: Denial[], searched_since?: string}} response
   * @returns {Child}
   */
  function render({ denials, searched_since: since }) {
    return card(
      {
        title: hasAny(attributes) ? t('Their latest denials') : t('Latest denials'),
        description: since && t('The search went back only to {time}.', { time: formatTime(since) }),
        actions: button(t('Refresh'), view.refresh),
      },
      denials.length
        ? denialTable(denials)
        : emptyState(
            'check',
            t('No denial is on record'),
            t('Each denial has an id, in its Weir-Decision-Id header. Paste one above to see why it happened.'),
          ),
    );
  }

  return view;
}

/** @param {Denial[]} denials */
function denialTable(denials) {
  return table(denials, [
    [t('Time'), (denial) => h('a', { href: explainHref(denial.id) }, timestamp(denial.time))],
    [t('Limit'), (denial) => denial.limit],
    [t('Key'), (denial) => denial.key && code(denial.key)],
    [t('Version'), (denial) => denial.policy_version],
    [t('Node'), (denial) => denial.node],
    ['', denialBadges],
  ]);
}

/** @param {Denial} denial */
function denialBadges({ reason, alike = 0, marked_wrong: mark }) {
  return [
    reason !== 'limit_exceeded' && badge(reason, 'warn'),
    alike > 0 && badge(t('and {n} like it', { n: formatNumber(alike) })),
    mark && badge(t('wrong'), 'bad'),
  ];
}

/**
 * Creates the button that marks a denial as wrong, or takes that mark back.
 * @param {Denial} denial
 * @param {Attributes | undefined} attributes Attributes that are confirmed to give the denied key.
 * @param {() => void} onDone
 */
function markButton(denial, attributes, onDone) {
  const undo = Boolean(denial.marked_wrong);
  const label = undo ? t('Take the mark back') : t('Mark as wrong');
  function confirmMark() {
    confirmAction({
      title: label,
      description: t('Reports count a marked denial as a false one. It changes no limit and no counter.'),
      fields: reasonField(),
      submitLabel: label,
      successMessage: t('Saved.'),
      submit: (form) => post(`denials/${denial.id}/mark`, { reason: reasonOf(form), undo, attributes }),
      onDone,
    });
  }
  return button(label, confirmMark, { role: 'editor' });
}

/**
 * Creates the button that resets the counter behind a denial.
 * @param {Explanation} decision
 * @param {Omit<ResetRequest, 'reason'>} counter Names the counter to the API.
 * @param {() => void} onDone
 */
function resetButton({ key, limit }, counter, onDone) {
  function confirmReset() {
    confirmAction({
      title: t('Reset the counter'),
      description: t('{key} gets the whole quota of {limit} again, on every node. This cannot be undone.', {
        key,
        limit,
      }),
      fields: reasonField(),
      submitLabel: t('Reset'),
      danger: true,
      successMessage: t('The counter is reset.'),
      submit: (form) => post('counters/reset', { ...counter, reason: reasonOf(form) }),
      onDone,
    });
  }
  return button(t('Reset the counter'), confirmReset, { role: 'editor', classes: 'danger' });
}

/**
 * Puts the reason for a decision in a sentence. A reason that the console does not know is returned as it is.
 * @param {Explanation} decision
 */
function describeReason(decision) {
  const { limit, key } = decision;
  switch (decision.reason) {
    case 'ok':
      return decision.limits.length ? t('Every enforced limit that applies has room.') : t('No limit applies.');
    case 'exempt':
      return t('The exemption {name} lifts a limit for it.', { name: decision.exemption });
    case 'limit_exceeded': {
      if (decision.from_id) {
        return t('The limit {limit} had no room for it.', { limit });
      }
      const wait = formatDuration(decision.retry_after_ms ?? 0);
      return t('The limit {limit} has no room for {key}. A retry passes after {wait}.', { limit, key, wait });
    }
    case 'cost_too_large':
      return t('Its cost is more than the limit {limit} ever allows.', { limit });
    case 'missing_attribute':
      return t('It lacks an attribute that the limit {limit} counts by.', { limit });
    case 'unknown_caller':
      return t('The lookup has no row for the caller.');
    case 'store_unavailable':
      return t('The store gave no answer, and the limit {limit} does not admit without it.', { limit });
    case 'overloaded':
      return t('The node had no room or no time for it.');
    default:
      return decision.reason;
  }
}

/**
 * Shows a decision: its reason, where and when it was made, each limit's verdict, and the request's attributes.
 * @param {Explanation} decision
 * @param {string} title
 * @param {Child} actions
 * @param {Child} notices
 */
function decisionCard(decision, title, actions, notices) {
  const storeWasDown = decision.degraded && decision.reason !== 'overloaded';
  const isCanary = decision.canary === decision.policy_version;
  const attributeLinks = Object.entries(decision.attributes).map(([name, value]) => {
    const pair = formatPair(name, value);
    return h('a', { href: explainHref(pair) }, code(pair));
  });
  return card(
    {
      title: h(decision.allowed ? 'span.good' : 'span.bad', null, title),
      description: describeReason(decision),
      actions,
    },
    notices,
    storeWasDown &&
      notice(
        'warn',
        t(
          'The store gave no answer, so failure modes decided. Under local, the numbers are those of the node’s emergency share.',
        ),
      ),
    factList([
      [t('Time'), timestamp(decision.time)],
      [t('Policy'), [versionLink(decision.policy_version), ' ', isCanary && badge(t('In canary'), 'info')]],
      [t('Node'), decision.node],
      [t('Region'), decision.region],
      [t('Id'), decision.id && code(decision.id)],
    ]),
    decision.limits.length > 0 && verdictTable(decision.limits),
    h('div.chips', null, attributeLinks),
  );
}

/** @param {LimitVerdict[]} limits */
function verdictTable(limits) {
  return table(limits, [
    [t('Limit'), (limit) => [h('b', null, limit.name), limit.owner && h('small', null, limit.owner)]],
    [t('Verdict'), verdictBadges],
    [t('Key'), (limit) => code(limit.key)],
    [
      t('Quota'),
      (limit) => [limit.quota, h('small', null, limit.algorithm, limit.override && ` · ${t('overridden')}`)],
    ],
    [t('Cost'), (limit) => [formatNumber(limit.cost, 12), limit.unit !== 'requests' && ` ${limit.unit}`], 'number'],
    [t('Left'), (limit) => formatNumber(limit.remaining, 12), 'number'],
    [t('Full in'), (limit) => (limit.reset_after_ms ? formatDuration(limit.reset_after_ms) : '–'), 'number'],
  ]);
}

/** @param {LimitVerdict} limit */
function verdictBadges({ allowed, shadow, on_store_failure: failureMode }) {
  return [
    allowed ? badge(t('Within'), 'good') : badge(t('Over'), shadow ? 'warn' : 'bad'),
    shadow && badge(t('shadow')),
    failureMode && badge(failureMode, 'warn'),
  ];
}
