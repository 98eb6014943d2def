// The nodes that are being emptied, and what that costs.

import { get } from "./api.js";
import { IDLED, chart, load, periodChoice } from "./chart.js";
import { h } from "./dom.js";
import {
  badge,
  faint,
  heading,
  link,
  meter,
  named,
  pager,
  poolLink,
  prose,
  section,
  table,
  tiles,
  when,
} from "./parts.js";
import { now, number, percent, relative, roughly, sum } from "./words.js";

export function draining(visit) {
  const drawCost = async () => {
    const [pools, seriesOf] = await Promise.all([get("page/pools"), load("pools")]);
    const total = (name) => sum(pools, (pool) => pool[name]);
    const costly = pools.filter((pool) => pool.drained_core_hours || pool.preemptions);
    return [
      tiles([
        ["Core-hours kept idle, in all", roughly(total("drained_core_hours"))],
        ["Evictions", number(total("preemptions"))],
        ["Core-hours lost to evictions", roughly(total("preempted_core_hours"))],
      ]),
      h(
        "div",
        { class: "cards" },
        costly.map((pool) => card(pool, seriesOf(pool.name))),
      ),
    ];
  };
  const listing = (name, draw) =>
    visit.live(async () => {
      const page = await get(`page/${name}`, { cursor: visit.cursor(name) });
      return [draw(page.items), pager(visit, name, page)];
    });
  return [
    heading("Draining", periodChoice(visit)),
    h(
      "p",
      { class: "lead" },
      "A core counts as kept idle while it is held for a wide job or a drain, and waiting work could use it.",
    ),
    visit.live(drawCost),
    section("Nodes being emptied for a job", listing("clearings", clearings)),
    section("Drains and maintenance windows", listing("drains", drains)),
  ];
}

function card(pool, series) {
  const total = (measure) => sum(series.points.filter(Boolean), (point) => point[measure]);
  const share = percent(total("idled"), total("limit"));
  return h(
    "article",
    { class: "card", "data-key": pool.name },
    h(
      "div",
      { class: "title" },
      h("h2", null, poolLink(pool.name)),
      share && faint(`${share} of its capacity in this period`),
    ),
    h(
      "p",
      null,
      `In all, ${roughly(pool.drained_core_hours)} core-hours idle and ${roughly(pool.preempted_core_hours)} evicted`,
    ),
    chart(series, IDLED),
  );
}

function clearings(found) {
  const columns = [
    ["Node", (row) => row.node],
    ["Pool", (row) => poolLink(row.pool), "minor"],
    ["For job", (row) => row.job && link(`/jobs/${row.job}`, row.job)],
    ["By", (row) => (row.preempts ? "preemption" : "waiting"), "minor"],
    ["Cores free", (row) => meter(row.free_cpus, row.cpus)],
    ["Tasks left", (row) => number(row.running), "figure minor"],
    ["Expected", (row) => (row.ready_at > now() ? relative(row.ready_at) : null), "figure"],
  ];
  return table(
    "Nodes being emptied",
    found,
    (row) => `${row.pool} ${row.node}`,
    columns,
    "No job is waiting for a node to empty.",
  );
}

function drains(found) {
  const columns = [
    ["Node", (row) => row.node],
    ["Pool", (row) => poolLink(row.pool), "minor"],
    ["State", (row) => badge(row.state)],
    ["Tasks left", (row) => number(row.running), "figure minor"],
    ["From", (row) => when(row.begins_at)],
    ["Until", (row) => when(row.ends_at) ?? faint("no end"), "minor"],
    ["Reason", (row) => row.reason && named(row.reason), "prose"],
  ];
  const otherwise = prose("No node is drained. `anyq drain NODE` empties one, now or for a window.");
  return table("Drains", found, (row) => `${row.pool} ${row.node} ${row.begins_at}`, columns, otherwise);
}
