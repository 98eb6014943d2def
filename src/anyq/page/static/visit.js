// A stay in one view: its parameters, and the parts of it that are kept up to date.

import { Refusal, queryString } from "./api.js";
import { h, patch } from "./dom.js";
import { sentence } from "./words.js";

const EVERY_MS = 2000;
const LONGEST_MS = 15000;
const REST_PER_WORK = 10; // A server that is slow to answer is asked less often.
const LASTING_REFUSALS = [400, 403, 404];

export class Visit {
  #sleepers = new Set();
  #troubles = new Map();
  #round = 0;
  #isOver = false;

  constructor(path, query, server, onSignedOut) {
    this.path = path;
    this.query = Object.fromEntries(new URLSearchParams(query));
    this.server = server;
    this.onSignedOut = onSignedOut;
    this.trails = {}; // For each paged listing, the cursors that led to the present page.
  }

  set(changes) {
    Object.assign(this.query, changes);
    history.replaceState(null, "", `#${this.path}${queryString(this.query)}`);
    this.refresh();
  }

  filter(changes) {
    this.trails = {};
    this.set(changes);
  }

  cursor(listing) {
    return this.trails[listing]?.at(-1);
  }

  refresh() {
    this.#round += 1;
    for (const wake of this.#sleepers) wake();
  }

  end() {
    this.#isOver = true;
    this.refresh();
    patch(document.getElementById("trouble"));
  }

  // An element that shows what `draw` gives, anew at each interval while the tab is visible.
  live(draw, everyMs = EVERY_MS) {
    const region = h("div", { class: "live", "aria-busy": "true" });
    this.#keepUp(region, draw, everyMs);
    return region;
  }

  async #keepUp(region, draw, everyMs) {
    while (!this.#isOver) {
      const [round, start] = [this.#round, performance.now()];
      this.#troubles.delete(region);
      try {
        patch(region, await draw());
      } catch (error) {
        if (!this.#isOver) this.#failed(region, error);
      }
      if (this.#isOver) return;
      region.removeAttribute("aria-busy");
      patch(document.getElementById("trouble"), [...this.#troubles.values()][0]);
      const restMs = Math.min(LONGEST_MS, REST_PER_WORK * (performance.now() - start));
      if (round === this.#round) await this.#sleep(Math.max(everyMs, restMs));
    }
  }

  #failed(region, error) {
    if (error.status === 401) this.onSignedOut(error);
    else if (LASTING_REFUSALS.includes(error.status))
      patch(region, h("p", { class: "empty" }, sentence(error.message)));
    else this.#troubles.set(region, `${explanation(error)} What you see may be out of date.`);
  }

  #sleep(ms) {
    return new Promise((resolve) => {
      const wake = () => {
        clearTimeout(timer);
        this.#sleepers.delete(wake);
        resolve();
      };
      const timer = setTimeout(() => document.hidden || wake(), ms);
      this.#sleepers.add(wake);
    });
  }
}

export const isThroughGateway = location.protocol === "http:";

export function explanation(error) {
  if (error instanceof Refusal) return sentence(error.message);
  console.error(error);
  return isThroughGateway ? "There is no answer. Is “anyq web” still running?" : "The server does not answer.";
}
