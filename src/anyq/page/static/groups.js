// Groups against their allocations.

import { get } from "./api.js";
import { SHARE, chart, load, periodChoice } from "./chart.js";
import { h } from "./dom.js";
import { bar, empty, faint, heading, named, prose, section, table, warning } from "./parts.js";
import { counted, duration, number, sentence, size } from "./words.js";

const MAX_CHARTS = 24;

export function groups(visit) {
  const draw = async () => {
    const [{ shares, shortfalls }, seriesOf] = await Promise.all([get("page/groups"), load("groups")]);
    const tree = shares.filter((row) => row.kind === "group" || (row.kind === "member" && visit.server.shared));
    const limited = shares.filter((row) => row.group === null);
    const charted = tree.filter((row) => row.kind === "group" && row.group);
    charted.sort((a, b) => b.allocation_cpus - a.allocation_cpus);
    const card = (row) =>
      h(
        "article",
        { class: "card", "data-key": row.group },
        h("h3", null, row.group),
        chart(seriesOf(row.group), SHARE),
      );
    return [
      shortfalls.map((each) => warning(prose(sentence(each)))),
      sharesTable("Groups", tree, "Nobody has run anything lately."),
      charted.length
        ? section("Use over time", h("div", { class: "cards" }, charted.slice(0, MAX_CHARTS).map(card)))
        : empty(prose("No groups are set up. A `[groups.NAME]` table in anyq.toml gives one an allocation.")),
      limited.length > 0 && section("Limited users, queues and routes", sharesTable("Limits", limited)),
    ];
  };
  return [heading("Groups", periodChoice(visit)), visit.live(draw)];
}

function who(row) {
  if (row.group === null) return [faint(`${row.kind} `), named(row[row.kind])];
  const depth = row.group.split(".").length - (row.kind === "group");
  const name = row.kind === "group" ? h("b", null, row.group || "(no group)") : named(row.user);
  return ["\u2003".repeat(depth), name];
}

function holding(row) {
  if (!row.allocation_cpus) return number(row.cpus);
  const inside = Math.min(row.cpus, row.allocation_cpus);
  const pieces = [
    ["busy", inside],
    ["warning", row.cpus - inside],
  ];
  const drawn = bar(pieces, Math.max(row.cpus, row.allocation_cpus), row.cpus > inside && inside);
  return h("span", { class: "meter" }, drawn, `${number(row.cpus)} of ${number(row.allocation_cpus)}`);
}

function limits(row) {
  const words = {
    cpus: (most) => counted(most, "core"),
    memory_mib: (most) => size(most) ?? "no memory",
    gpus: (most) => counted(most, "GPU"),
    tasks: (most) => counted(most, "task"),
    time_s: (most) => `${duration(most)} a task`,
    idle_jobs: (most) => `${number(most)} idle`,
  };
  const stated = Object.keys(words).filter((name) => row[`limit_${name}`] !== null);
  return stated.map((name) => words[name](row[`limit_${name}`])).join(", ");
}

function sharesTable(label, rows, otherwise) {
  const count = (name) => (row) => (row[name] ? number(row[name]) : null);
  const against = (name, show) => (row) =>
    row[`allocation_${name}`]
      ? `${show(row[name]) ?? 0} of ${show(row[`allocation_${name}`])}`
      : show(row[name] || null);
  const columns = [
    ["Who", who],
    [label === "Groups" ? "Cores, of the allocation" : "Cores", holding],
    ["Borrowed", count("borrowed_cpus"), "figure minor"],
    ["Outside anyq", count("direct_cpus"), "figure minor"],
    ["In VMs", count("vm_cpus"), "figure minor"],
    ["Memory", against("memory_mib", size), "figure minor"],
    ["GPUs", against("gpus", number), "figure minor"],
    ["Recent cores", (row) => number(row.recent_cpus, 1), "figure minor"],
    ["Running", count("tasks"), "figure minor"],
    ["Suspended", count("suspended_tasks"), "figure minor"],
    ["Waiting", count("waiting_tasks"), "figure minor"],
    ["Back within", (row) => row.reclaim_s && duration(row.reclaim_s), "figure minor"],
    ["Limits", limits, label === "Groups" ? "prose minor" : "prose"],
  ];
  return table(
    label,
    rows,
    (row) => JSON.stringify([row.kind, row.group, row.user, row.queue, row.route]),
    columns,
    otherwise,
  );
}
