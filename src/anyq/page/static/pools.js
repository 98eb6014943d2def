// Every pool, and one pool with its node classes.

import { Refusal, get } from "./api.js";
import { USE, chart, load, periodChoice, sparkline } from "./chart.js";
import { h } from "./dom.js";
import {
  badge,
  facts,
  faint,
  heading,
  link,
  meter,
  pager,
  poolLink,
  prose,
  section,
  table,
  tiles,
  warning,
} from "./parts.js";
import { counted, duration, listed, number, roughly, sentence, size, sum, tally } from "./words.js";

export function pools(visit) {
  const draw = async () => {
    const [found, seriesOf] = await Promise.all([get("page/pools"), load("pools")]);
    return [
      totals(found),
      h(
        "div",
        { class: "cards" },
        found.map((each) => card(each, seriesOf(each.name))),
      ),
    ];
  };
  return [heading("Pools", periodChoice(visit)), visit.live(draw)];
}

function totals(found) {
  const total = (name) => sum(found, (each) => each[name]);
  return tiles([
    ["Free cores", number(total("free_cpus")), `of ${number(total("cpus"))}`],
    total("gpus") && ["Free GPUs", number(total("free_gpus")), `of ${number(total("gpus"))}`],
    ["Nodes", number(total("nodes"))],
    ["Tasks running", number(total("running"))],
    ["Pending in pools", number(total("pending"))],
  ]);
}

const trouble = (each) => each.reason && warning(prose(sentence(each.reason)));

function card(each, series) {
  const tasks = tally({ running: each.running, pending: each.pending });
  const figures = [
    `${number(each.free_cpus)} of ${counted(each.cpus, "core")} free`,
    counted(each.nodes, each.cloud ? "VM" : "node"),
    tasks,
  ];
  return h(
    "article",
    { class: "card", "data-key": each.name },
    h("div", { class: "title" }, h("h2", null, poolLink(each.name)), faint(each.kind), badge(each.state)),
    h("p", null, figures.filter(Boolean).join(" · ")),
    chart(series, USE),
    trouble(each),
  );
}

export function pool(visit, name) {
  const drawPool = async () => {
    const [found, seriesOf] = await Promise.all([get("page/pools"), load("pools")]);
    const own = found.find((each) => each.name === name);
    if (!own) throw new Refusal(404, `there is no pool ${name}`);
    const use = h("div", { class: "card tall" }, chart(seriesOf(name), USE));
    return [
      trouble(own),
      totals([own]),
      h("div", { class: "columns" }, use, h("div", { class: "card" }, details(own))),
    ];
  };
  const drawClasses = async () => {
    const query = { pool: name, cursor: visit.cursor("classes") };
    const [page, seriesOf] = await Promise.all([get("page/classes", query), load(`classes/${name}`)]);
    return [classes(page.items, seriesOf), pager(visit, "classes", page)];
  };
  const title = [link("/pools", "Pools"), faint(" / "), name];
  return [heading(title, periodChoice(visit)), visit.live(drawPool), section("Node classes", visit.live(drawClasses))];
}

function details(own) {
  const outOf = (used, most) => roughly(used) + (most ? ` of ${roughly(most)}` : "");
  return facts({
    State: badge(own.state),
    Kind: own.kind,
    Mode: own.mode,
    Memory: own.memory_mib && `${size(own.free_memory_mib) ?? "none"} free of ${size(own.memory_mib)}`,
    "Usual wait": own.usual_wait_s && duration(own.usual_wait_s),
    "Core-hours": own.used_core_hours && outOf(own.used_core_hours, own.budget_core_hours),
    Instances: own.cloud && outOf(own.cloud.instances, own.cloud.max_instances),
    Spent: own.cloud && outOf(own.cloud.spent, own.cloud.budget),
    Pilots:
      own.pilots && link("/pilots", tally({ running: own.pilots.running, pending: own.pilots.pending }) || "none"),
    Drained: own.drained.length && link("/draining", listed(own.drained)),
    Quarantined: listed(Object.keys(own.quarantined)),
  });
}

function classes(found, seriesOf) {
  const notes = (kind) => [
    ...Object.entries(kind.resources).map(([name, count]) => `${name}=${count}`),
    ...["drained", "quarantined"].filter((why) => kind[why].length).map((why) => `${why}: ${listed(kind[why])}`),
    ...(kind.host_busy ? [`busy: ${kind.host_busy}`] : []),
  ];
  const ad = (kind) => {
    const lines = Object.entries(kind.attributes).map(([name, value]) => `${name} = ${value}`);
    const content = [
      kind.vms === null && h("p", null, listed(kind.nodes, 40)),
      h("pre", null, lines.sort().join("\n")),
    ];
    return h("details", null, h("summary", null, kind.class.split("#")[0]), content);
  };
  const columns = [
    ["Class", ad, "prose"],
    ["VMs", (kind) => kind.vms, "figure"],
    ["Nodes up", (kind) => kind.vms === null && `${number(kind.up)} of ${number(kind.count)}`, "figure"],
    ["Cores each", (kind) => number(kind.cpus), "figure minor"],
    ["Memory", (kind) => size(kind.memory_mib), "figure minor"],
    ["GPUs", (kind) => kind.gpus || null, "figure minor"],
    ["Time limit", (kind) => kind.max_time_s && duration(kind.max_time_s), "figure minor"],
    [
      "Cores taken",
      (kind) => kind.vms === null && meter(Math.max(0, kind.up * kind.cpus - kind.free_cpus), kind.up * kind.cpus),
    ],
    ["Over time", (kind) => sparkline(seriesOf(kind.class), USE)],
    ["Notes", (kind) => notes(kind).join("; "), "prose"],
  ];
  return table("Node classes", found, (kind) => kind.class, columns, "The pool has no nodes just now.");
}
