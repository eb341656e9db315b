import { get, post } from '../api.js';
import { confirmAction, reasonField, reasonOf } from '../dialog.js';
import { h } from '../dom.js';
import { field, formList, formText, select } from '../form.js';
import { formatNumber, formatPair, parsePairs } from '../format.js';
import { describeReview, stateBadge } from '../labels.js';
import { t } from '../language.js';
import { liveView } from '../live.js';
import { button, card, code, emptyCard, heading, table, timestamp } from '../ui.js';
import { reviewButtons } from './version-actions.js';

/** @import { Exemption } from '../../types/api.js' */
/** @import { Child } from '../../types/dom.js' */

const maxEndedShown = 50;
const secondsPerHour = 3600;

/**
 * Renders the open and the ended exemptions, with buttons to request, review and revoke them.
 * @param {AbortSignal} signal Stops the page's polling.
 * @returns {Child}
 */
export function exemptionsPage(signal) {
  const view = liveView(signal, () => get('exemptions', { all: true }), render);

  /**
   * @param {string} classes
   * @returns {HTMLElement}
   */
  function requestButton(classes) {
    return button(t('Request an exemption'), () => confirmRequest(view.refresh), { role: 'editor', classes });
  }

  /**
   * @param {{exemptions: Exemption[]}} response
   * @returns {Child}
   */
  function render({ exemptions }) {
    const open = exemptions.filter(isOpen);
    const ended = exemptions.filter((exemption) => !isOpen(exemption)).slice(0, maxEndedShown);
    return [
      open.length > 0
        ? card({ title: t('In force, or awaiting approval') }, exemptionTable(open, view.refresh))
        : emptyCard(
            'exemptions',
            t('No one is exempt'),
            t('An exemption lifts limits for some callers, for an import or a launch, and then ends by itself.'),
            requestButton(''),
          ),
      ended.length > 0 && card({ title: t('Ended') }, exemptionTable(ended)),
    ];
  }

  return [
    heading(t('Exemptions'), t('Limits lifted for a while, with no new version.'), requestButton('primary')),
    view,
  ];
}

/** @param {Exemption} exemption */
function isOpen(exemption) {
  return exemption.state === 'proposed' || exemption.state === 'active';
}

/**
 * @param {Exemption[]} exemptions
 * @param {() => void} [onDone] Is called after a review or a revocation. Without it, the rows have no buttons.
 */
function exemptionTable(exemptions, onDone) {
  return table(exemptions, [
    [t('For'), (exemption) => [matchedCallers(exemption), h('small', null, exemption.reason)]],
    [t('Lifts'), (exemption) => exemption.limits?.join(', ') ?? t('Every limit')],
    [t('State'), (exemption) => stateBadge(exemption.state)],
    [t('Author'), (exemption) => [exemption.author, h('small', null, describeReview(exemption.review))]],
    [t('Ends'), (exemption) => timestamp(exemption.expires)],
    [t('Uses'), (exemption) => formatNumber(exemption.uses), 'number'],
    ['', (exemption) => onDone && exemptionActions(exemption, onDone)],
  ]);
}

/**
 * Shows the attributes of the callers that an exemption applies to.
 * @param {Exemption} exemption
 */
function matchedCallers({ match }) {
  if (!match) {
    return h('b', null, t('Everyone'));
  }
  return Object.entries(match).flatMap(([name, values]) => values.map((value) => [code(formatPair(name, value)), ' ']));
}

/**
 * @param {Exemption} exemption
 * @param {() => void} onDone
 */
function exemptionActions({ id, state, author }, onDone) {
  function confirmRevoke() {
    confirmAction({
      title: t('Revoke this exemption'),
      description: t('The limits apply again at once.'),
      fields: reasonField({ required: false }),
      submitLabel: t('Revoke'),
      danger: true,
      successMessage: t('Revoked.'),
      submit: (form) => post(`exemptions/${id}/revoke`, { reason: reasonOf(form) }),
      onDone,
    });
  }
  return h(
    'div.actions',
    null,
    state === 'proposed' && reviewButtons(`exemptions/${id}`, author, onDone, 'small'),
    button(t('Revoke'), confirmRevoke, { role: 'editor', classes: 'small.danger' }),
  );
}

/**
 * Opens the dialog that requests an exemption.
 * @param {() => void} onDone
 */
function confirmRequest(onDone) {
  const matchInput = h('input', {
    name: 'match',
    required: true,
    pattern: '.*\\S.*',
    placeholder: 'tenant=acme',
    autocomplete: 'off',
  });
  const limitsInput = h('input', { name: 'limits', autocomplete: 'off' });
  const durationSelect = select({ name: 'seconds' }, [
    [secondsPerHour, t('1 hour')],
    [6 * secondsPerHour, t('6 hours')],
    [24 * secondsPerHour, t('1 day')],
    [7 * 24 * secondsPerHour, t('7 days')],
  ]);
  confirmAction({
    title: t('Request an exemption'),
    description: t('It lifts nothing until someone else approves it.'),
    fields: [
      field(t('For'), matchInput, t('Attributes that must all match. Give a name twice for either of two values.')),
      field(t('Limits to lift'), limitsInput, t('With commas between. Leave it empty to lift them all.')),
      field(t('Lasts'), durationSelect),
      reasonField(),
    ],
    submitLabel: t('Request'),
    successMessage: t('It awaits approval.'),
    submit: (form) =>
      post('exemptions', {
        match: parseMatch(formText(form, 'match')),
        limits: formList(form, 'limits'),
        seconds: Number(formText(form, 'seconds')),
        reason: reasonOf(form),
      }),
    onDone,
  });
}

/**
 * Parses name=value pairs, and groups the values by name.
 * @param {string} text
 */
function parseMatch(text) {
  /** @type {Record<string, string[]>} It has no prototype, so that an attribute may be named "constructor". */
  const match = Object.create(null);
  for (const [name, value] of parsePairs(text)) {
    match[name] ??= [];
    match[name].push(value);
  }
  return match;
}
