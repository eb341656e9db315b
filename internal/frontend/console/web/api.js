// The client of the admin API, and the state of who is signed in.

import { t } from './language.js';

/** @import { Caller, GetRoutes, PostRoutes, Problem, Role } from '../types/api.js' */

/** @typedef {Record<string, string | number | boolean>} Query The parameters of a query string. */

// The token stays in this tab and goes in a header, so no other site can have the browser send it.
const tokenKey = 'weir-token';

// Each role may do all that the roles before it may.
const roles = ['viewer', 'editor', 'approver', 'admin'];

const getTimeoutMs = 20_000;
const postTimeoutMs = 120_000;

/** @type {Caller | null} */
let caller = null;

/** The error for a call that the node refused or did not respond to. Its message is fit to show to the user. */
export class ApiError extends Error {
  /**
   * @param {number} status The HTTP status, or 0 if there was no response.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * Reports whether a call failed because its token is wrong or was revoked.
 * @param {unknown} error
 * @returns {boolean}
 */
export function isUnauthorized(error) {
  return error instanceof ApiError && error.status === 401;
}

/**
 * Calls the admin API, and resolves to the response if its status is 2xx. Otherwise it rejects with an ApiError.
 * A 401 also signs the user out.
 * @param {string} path The path after /v1/, with any query string.
 * @param {object} [body] With a body the call is a POST of JSON, and without one a GET.
 * @param {string | null} [token] By default, the token stored for this tab.
 * @returns {Promise<Response>}
 */
export async function send(path, body, token = sessionStorage.getItem(tokenKey)) {
  let response;
  try {
    response = await fetch(`v1/${path}`, {
      method: body ? 'POST' : 'GET',
      body: body && JSON.stringify(body),
      headers: { 'Weir-Token': String(token) },
      signal: AbortSignal.timeout(body ? postTimeoutMs : getTimeoutMs),
    });
  } catch {
    throw new ApiError(0, t('The node does not answer.'));
  }
  if (response.ok) {
    return response;
  }
  if (response.status === 401 && caller) {
    signOut(t('Your token no longer works. Sign in again.'));
  }
  /** @type {Partial<Problem>} */
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail ?? `HTTP ${response.status}`);
}

/**
 * Returns the path with the query string appended.
 * @param {string} path
 * @param {Query} query
 * @returns {string}
 */
export function withQuery(path, query) {
  const pairs = Object.entries(query).map(([name, value]) => [name, String(value)]);
  return `${path}?${new URLSearchParams(pairs)}`;
}

/**
 * Sends a GET, and resolves to the decoded JSON of the response. It rejects with an ApiError if the call fails.
 * @template {keyof GetRoutes} Path
 * @param {Path} path The path after /v1/.
 * @param {Query} [query]
 * @returns {Promise<GetRoutes[Path]>}
 */
export async function get(path, query) {
  const response = await send(query ? withQuery(path, query) : path);
  return response.json();
}

/**
 * Sends a POST, and resolves to the decoded JSON of the response. It rejects with an ApiError if the call fails.
 * @template {keyof PostRoutes} Path
 * @param {Path} path The path after /v1/.
 * @param {PostRoutes[Path]['body']} body
 * @returns {Promise<PostRoutes[Path]['response']>}
 */
export async function post(path, body) {
  const response = await send(path, body);
  return response.json();
}

/**
 * Asks the node whose token this is, makes that person the caller, and stores the token for this tab.
 * It rejects with an ApiError if the token is wrong or the call fails.
 * @param {string | null} [token] By default, the token stored for this tab. With null, the function does nothing.
 * @returns {Promise<void>}
 */
export async function signIn(token = sessionStorage.getItem(tokenKey)) {
  if (token === null) {
    return;
  }
  // A token is printable ASCII. With some other characters in a header, fetch would fail as if the node were down.
  if (!/^[ -~]+$/.test(token)) {
    throw new ApiError(401, '');
  }
  const response = await send('whoami', undefined, token);
  caller = await response.json();
  sessionStorage.setItem(tokenKey, token);
}

/**
 * Forgets the caller and the token, and shows the sign-in page.
 * @param {string} [message] Tells the user why, on that page.
 * @returns {void}
 */
export function signOut(message) {
  caller = null;
  sessionStorage.removeItem(tokenKey);
  dispatchEvent(new CustomEvent('weir-redraw', { detail: message }));
}

/**
 * Reports whether someone is signed in.
 * @returns {boolean}
 */
export function isSignedIn() {
  return caller !== null;
}

/**
 * Returns the person who is signed in, and throws if no one is.
 * @returns {Caller}
 */
export function currentCaller() {
  if (!caller) {
    throw new ApiError(401, t('Your token no longer works. Sign in again.'));
  }
  return caller;
}

/**
 * Reports whether the caller has the role or a higher one. The node enforces roles; this check only spares the user
 * a call that would be refused.
 * @param {Role} role
 * @returns {boolean}
 */
export function hasRole(role) {
  return roles.indexOf(currentCaller().role) >= roles.indexOf(role);
}
