// Leases.

import { get } from "./api.js";
import { h } from "./dom.js";
import { PAGE_ROWS } from "./jobs.js";
import { badge, choice, faint, heading, meter, named, pager, poolLink, prose, table, when } from "./parts.js";
import { counted, relative, size } from "./words.js";

const OVER = ["released", "ended", "failed"];

export function leases(visit) {
  const draw = async () => {
    const found = (await get("leases")).filter((lease) => visit.query.all || !OVER.includes(lease.state)).reverse();
    const start = visit.cursor("leases") ?? 0;
    const next = start + PAGE_ROWS < found.length && start + PAGE_ROWS;
    const otherwise = prose("No leases. `anyq lease create` holds cores in a batch pool, or a VM in a cloud.");
    const listing = table(
      "Leases",
      found.slice(start, start + PAGE_ROWS),
      (lease) => lease.id,
      columns(visit),
      otherwise,
    );
    return [listing, pager(visit, "leases", { next })];
  };
  const which = choice("Which", { "": "Current", yes: "All" }, visit.query.all ?? "", (all) => visit.filter({ all }));
  return [heading("Leases", which), visit.live(draw)];
}

function holds(lease) {
  const words = [counted(lease.cpus, "core"), size(lease.memory_mib), lease.gpus && counted(lease.gpus, "GPU")];
  return [words.filter(Boolean).join(", "), lease.flavour && faint(` ${lease.flavour}`)];
}

function ends(lease) {
  if (!lease.ends_at) return OVER.includes(lease.state) || lease.type !== "vm" ? null : faint("no end");
  return OVER.includes(lease.state) ? when(lease.ends_at) : [when(lease.ends_at), faint(` ${relative(lease.ends_at)}`)];
}

function columns({ server }) {
  const note = (lease) =>
    lease.notice ? h("b", null, "About to end: ", prose(lease.notice)) : lease.note && prose(lease.note);
  return [
    ["Id", (lease) => lease.id, "figure"],
    ["Name", (lease) => lease.name && named(lease.name), "name"],
    server.shared && ["Owner", (lease) => named(lease.owner), "minor"],
    ["Group", (lease) => lease.group, "minor"],
    ["Pool", (lease) => poolLink(lease.pool)],
    ["Kind", (lease) => badge(lease.kind), "minor"],
    ["State", (lease) => badge(lease.state)],
    ["Holds", holds],
    ["Cores busy", (lease) => lease.connected_cpus > 0 && meter(lease.busy_cpus, lease.connected_cpus), "minor"],
    ["Address", (lease) => lease.address, "minor"],
    ["Ends", ends],
    ["Note", note, "prose"],
  ];
}
