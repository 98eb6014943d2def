// Signs in, and shows the view that the address names.

import { forgetToken, get, hasToken, redeem } from "./api.js";
import { h } from "./dom.js";
import { draining } from "./draining.js";
import { groups } from "./groups.js";
import { job } from "./job.js";
import { jobs } from "./jobs.js";
import { onKey, showKeys } from "./keys.js";
import { leases } from "./leases.js";
import { empty } from "./parts.js";
import { pilots } from "./pilots.js";
import { pool, pools } from "./pools.js";
import { signIn } from "./signin.js";
import { Visit, explanation } from "./visit.js";

const VIEWS = new Map(Object.entries({ pools, groups, jobs, pilots, leases, draining, "pools/": pool, "jobs/": job }));
const THEMES = ["system", "light", "dark"];
const RETRY_MS = 2000;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
let server = null;
let visit = null;

function show(...content) {
  main.replaceChildren(h("div", null, content));
  document.title = `${main.querySelector("h1")?.textContent ?? "Waiting"} · anyq`;
  document.querySelector("header nav").hidden = !server;
  byId("who").textContent = server?.shared ? server.user : "";
  byId("sign-out").hidden = !hasToken();
}

function signedOut(refusal) {
  visit?.end();
  server = null;
  forgetToken();
  show(signIn(refusal, enter));
}

function route() {
  const [, name = "pools", part = "", query] = location.hash.match(/^#\/(\w+)(?:\/([\w.-]+))?(?:\?(.*))?$/) ?? [];
  const view = VIEWS.get(part ? `${name}/` : name) ?? pools;
  visit?.end();
  visit = new Visit(`/${name}${part && "/"}${part}`, query, server, signedOut);
  show(view(visit, part));
  for (const each of document.querySelectorAll("header nav a"))
    each.ariaCurrent = each.hash === `#/${name}` ? "page" : null;
}

async function enter() {
  const code = location.hash.match(/^#code=([\w-]+)$/)?.[1];
  let spent = null;
  if (code) {
    history.replaceState(null, "", "#/pools");
    await redeem(code).catch((error) => (spent = error)); // This browser may have used it, and have the key.
  }
  try {
    server = await get("server");
  } catch (error) {
    if ([401, 403].includes(error.status)) return signedOut(spent ?? error);
    show(empty(explanation(error)));
    return setTimeout(enter, RETRY_MS);
  }
  route();
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
  byId("theme").onclick = () => setTheme(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
}

addEventListener("hashchange", () => {
  if (!server || location.hash.startsWith("#code=")) return enter();
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => server && onKey(event));
document.addEventListener("visibilitychange", () => document.hidden || visit?.refresh());
byId("skip").onclick = () => main.focus();
byId("keys").onclick = showKeys;
byId("sign-out").onclick = () => {
  forgetToken();
  location.reload();
};
setTheme(localStorage.getItem("theme") ?? "system");
enter();
