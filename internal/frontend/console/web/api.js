import { t } from './language.js';

// The token stays in this tab and goes in a header, so no other site can have the browser send it.
const tokenKey = 'weir-token';
const roles = ['viewer', 'editor', 'approver', 'admin'];

/** @type {{name: string, role: string, node: string, no_control_plane?: string} | null} */
export let caller = null;

export class Refusal extends Error {
  /** @param {number} status 0 if nothing answered @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @param {string} path @param {object} [body] @param {string} [token] @returns {Promise<Response>} */
export async function send(path, body, token = sessionStorage.getItem(tokenKey)) {
  let response;
  try {
    response = await fetch(`v1/${path}`, {
      method: body ? 'POST' : 'GET', body: body && JSON.stringify(body), headers: { 'Weir-Token': token }, signal: AbortSignal.timeout(body ? 120_000 : 20_000),
    });
  } catch {
    throw new Refusal(0, t('The node does not answer.'));
  }
  if (response.ok) return response;
  if (response.status === 401 && caller) signOut(t('Your token no longer works. Sign in again.'));
  const problem = await response.json().catch(() => ({}));
  throw new Refusal(response.status, problem.detail ?? `HTTP ${response.status}`);
}

/** @param {string} path @param {Record<string, any>} [query] @returns {Promise<any>} */
export const get = async (path, query) => (await send(query ? `${path}?${new URLSearchParams(query)}` : path)).json();

/** @param {string} path @param {object} body @returns {Promise<any>} */
export const post = async (path, body) => (await send(path, body)).json();

/** With no token, it tries the one that this tab had. @param {string | null} [token] */
export async function signIn(token = sessionStorage.getItem(tokenKey)) {
  if (token === null) return;
  if (!/^[ -~]+$/.test(token)) throw new Refusal(401, '');
  caller = await (await send('whoami', undefined, token)).json();
  sessionStorage.setItem(tokenKey, token);
}

/** @param {string} [why] */
export function signOut(why) {
  caller = null;
  sessionStorage.removeItem(tokenKey);
  dispatchEvent(new CustomEvent('weir-redraw', { detail: why }));
}

/** This only spares people a refusal; the node is what enforces roles. @param {string} role */
export const may = (role) => roles.indexOf(caller.role) >= roles.indexOf(role);
