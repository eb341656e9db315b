// @ts-check
// Calls a rate-limited API, paced through a Weir limit that all callers share.
//
//     node paced-client.mjs WEIR_URL METHOD URL [COUNT]

import { setTimeout as sleep } from "node:timers/promises";
import { pathToFileURL } from "node:url";

const IDEMPOTENT = ["GET", "HEAD", "OPTIONS", "PUT", "DELETE"];
const PASSING = [429, 502, 503, 504];
const MAX_ATTEMPTS = 4;
const MAX_PAUSE_MS = 60_000;
const RETRY_RESERVE = 10;
const RETRIES_PER_CALL = 0.1;

/** The call was not made, since its turn would come too late. */
export class RateLimited extends Error {}

/** @param {Response} response @returns {number} */
function retryAfterMs(response) {
  const text = response.headers.get("Retry-After") ?? "0";
  const asked = /^\d+$/.test(text) ? Number(text) * 1000 : Date.parse(text) - Date.now();
  return PASSING.includes(response.status) && asked > 0 ? asked : 0;
}

/** Calls one API. */
export class PacedClient {
  #budget = RETRY_RESERVE;
  #pausedUntil = 0;

  /** @param {string} weirUrl @param {string} [token] */
  constructor(weirUrl, token = "") {
    this.weirUrl = weirUrl;
    this.token = token;
  }

  /** @param {string} method @param {string} url @param {string} [body] @returns {Promise<Response>} */
  async call(method, url, body) {
    this.#budget = Math.min(this.#budget + RETRIES_PER_CALL, RETRY_RESERVE);
    for (let attempt = 1; ; attempt++) {
      await this.#awaitTurn(url);
      let asked = 0;
      const response = await fetch(url, { method, body, signal: AbortSignal.timeout(30_000) }).catch((error) => {
        if (!this.#mayRetry(method, attempt)) throw error;
      });
      if (response) {
        asked = retryAfterMs(response);
        this.#pausedUntil = Math.max(this.#pausedUntil, performance.now() + asked);
        if (!PASSING.includes(response.status) || asked > MAX_PAUSE_MS || !this.#mayRetry(method, attempt)) return response;
        await response.body?.cancel();
      }
      await sleep(asked + (50 + Math.random() * 50) * 2 ** attempt);
    }
  }

  /** @param {string} method @param {number} attempt @returns {boolean} */
  #mayRetry(method, attempt) {
    if (!IDEMPOTENT.includes(method) || attempt === MAX_ATTEMPTS || this.#budget < 1) return false;
    this.#budget--;
    return true;
  }

  /** @param {string} url @returns {Promise<void>} */
  async #awaitTurn(url) {
    const pause = this.#pausedUntil - performance.now();
    if (pause > MAX_PAUSE_MS) throw new RateLimited(`the API asked for a pause, of which ${Math.round(pause)} ms are left`);
    await sleep(Math.max(pause, 0));
    const answer = await fetch(`${this.weirUrl}/v1/check`, {
      method: "POST",
      headers: { "Weir-Token": this.token },
      body: JSON.stringify({ attributes: { host: new URL(url).hostname }, wait_ms: MAX_PAUSE_MS }),
      signal: AbortSignal.timeout(MAX_PAUSE_MS + 5000),
    });
    const decision = await answer.json();
    if (!decision.allowed) throw new RateLimited(decision.reason ?? decision.detail);
    await sleep(decision.delay_ms);
  }
}

if (import.meta.url === pathToFileURL(process.argv[1]).href) {
  const [weirUrl, method, url, count = "1"] = process.argv.slice(2);
  const client = new PacedClient(weirUrl, process.env.WEIR_API_TOKEN);
  for (let i = 0; i < Number(count); i++) {
    const response = await client.call(method, url);
    await response.body?.cancel();
    console.log(String(response.status));
  }
}
