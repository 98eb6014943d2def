// Pilots, pool by pool and one by one.

import { get } from "./api.js";
import { badge, empty, heading, link, meter, named, pager, poolLink, prose, section, table, when } from "./parts.js";
import { duration, listed, now, number, percent, roughly, tally } from "./words.js";

export function pilots(visit) {
  const draw = async () => {
    const [pools, page] = await Promise.all([
      get("page/pools"),
      get("page/pilots", { cursor: visit.cursor("pilots") }),
    ]);
    const batch = pools.filter((pool) => pool.pilots);
    if (!batch.length) return empty("Pilots are batch jobs or VMs that run many tasks. No pool here uses them.");
    return [byPool(batch), section("Now", each(page.items, visit.server), pager(visit, "pilots", page))];
  };
  return [heading("Pilots"), visit.live(draw)];
}

function byPool(pools) {
  const columns = [
    ["Pool", (pool) => poolLink(pool.name)],
    ["Mode", (pool) => pool.mode, "minor"],
    ["Running", ({ pilots }) => number(pilots.running), "figure"],
    ["Pending", ({ pilots }) => number(pilots.pending), "figure"],
    ["Core-hours", ({ pilots }) => roughly(pilots.core_hours), "figure minor"],
    ["Idle", ({ pilots }) => percent(pilots.idle_core_hours, pilots.core_hours), "figure"],
    ["How they ended", ({ pilots }) => tally(pilots.ended), "prose minor"],
    ["Last error", ({ pilots }) => pilots.last_error && prose(pilots.last_error), "prose"],
  ];
  return table("Pilots by pool", pools, (pool) => pool.name, columns);
}

function each(found, server) {
  const columns = [
    ["Pool", (pilot) => poolLink(pilot.pool)],
    ["Native id", (pilot) => pilot.native_id],
    server.shared && ["Owner", (pilot) => named(pilot.owner), "minor"],
    ["State", (pilot) => badge(pilot.state)],
    ["Nodes", (pilot) => listed(pilot.nodes), "minor"],
    ["Cores busy", (pilot) => meter(pilot.busy_cpus, pilot.cpus)],
    ["Asked for", (pilot) => when(pilot.asked_at), "figure minor"],
    ["Time left", (pilot) => (pilot.ends_at ? duration(pilot.ends_at - now()) : null), "figure minor"],
    ["Lease", (pilot) => pilot.lease && link("/leases", pilot.lease), "figure minor"],
    ["The pool says", (pilot) => pilot.note, "prose minor"],
  ];
  return table("Pilots", found, (pilot) => pilot.attempt, columns, "No pilot is running or pending.");
}
