// One job or task: why it waits, its output, what it asks for, and its tasks or attempts.

import { actions } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { PAGE_ROWS, progress, stateChoice, statesOf } from "./jobs.js";
import { output } from "./output.js";
import { badge, facts, faint, heading, link, named, pager, poolLink, prose, section, table, when } from "./parts.js";
import { counted, duration, listed, runTime, sentence, size, tally } from "./words.js";

const WHY_EVERY_MS = 5000; // It costs the server more than the rest.

export function job(visit, target) {
  const [, id, index] = target.match(/^(\d{1,15})(?:\.(\d{1,15}))?$/) ?? [];
  if (!id) return heading("There is no such job");
  const task = index ?? null;
  const page = h("div", { class: "stack" });
  let view;
  const draw = async () => {
    view = await get(`jobs/${id}`, { task, limit: 0 });
    const isMany = task === null && view.tasks > 1;
    if (!page.firstChild) page.append(...rest(visit, id, task, isMany, () => view.counts));
    const tools = [badge(view.state), h("span", { class: "spacer" }), actions(visit, view, view.counts, task)];
    return [
      h("div", { class: "title" }, h("h2", { class: "name" }, named(view.dag?.node ?? view.name)), tools),
      h("div", { class: "card" }, isMany && progress(view), details(view, task)),
    ];
  };
  const title = [link("/jobs", "Jobs"), faint(" / "), task === null ? id : [link(`/jobs/${id}`, id), `.${task}`]];
  return [heading(title), visit.live(draw), page];
}

function rest(visit, id, task, isMany, countsNow) {
  const why = visit.live(async () => reasons(await get(`jobs/${id}/why`, { task })), WHY_EVERY_MS);
  const listing = isMany ? section("Tasks", stateChoice(visit), tasks(visit, id)) : attempts(visit, id, task);
  return [why, output(visit, id, task, isMany, countsNow), listing];
}

function needs(request) {
  const words = [
    counted(request.cpus, "core"),
    request.memory_mib && `${size(request.memory_mib)} of memory`,
    request.disk_mib && `${size(request.disk_mib)} of disk`,
    request.gpus && counted(request.gpus, `${request.gpu_type ?? ""} GPU`.trim()),
    ...Object.entries(request.resources ?? {}).map(([name, count]) => `${count} ${name}`),
    request.nodes > 1 && counted(request.nodes, "node"),
    request.whole_node && "the whole node",
    request.time_s && `at most ${duration(request.time_s)}`,
  ];
  return words.filter(Boolean).join(", ");
}

// The view's times are the whole job's, and the view of a whole DAG has only its first node's command.
function details(view, task) {
  const code = (text) => text && h("code", null, text);
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const parents = view.after.slice(0, 20).map((each) => [link(`/jobs/${each.job}`, each.job), ` (${each.until}) `]);
  const who = facts({
    Owner: named(view.owner),
    Group: view.group,
    Queue: view.queue,
    Route: view.route,
    Priority: view.priority,
    Submitted: when(view.submitted_at),
    Started: task === null && when(view.started_at),
    Ended: task === null && view.ended_at && [when(view.ended_at), view.started_at && faint(` after ${runTime(view)}`)],
  });
  const order = {
    After: parents.length && parents,
    Nodes: view.dag && tally(view.dag.counts),
    Parents: view.dag?.parents.length && named(listed(view.dag.parents)),
  };
  const what = {
    Needs: needs(view.request),
    Requires: code(view.requirements),
    Container: view.container,
    Command: code(view.first_task.argv.map(quoted).join(" ")),
    Folder: code(view.first_task.cwd),
  };
  return h("div", { class: "pair" }, who, facts(view.dag && task === null ? order : { ...order, ...what }));
}

function reasons({ state, counts, reasons: lines, pools }) {
  if (!lines.length && !pools.length) return null;
  const title = counts.queued || counts.held ? "Why it waits" : state === "running" ? "Where it is" : "What happened";
  const prospect = (pool) =>
    h(
      "li",
      null,
      poolLink(pool.name),
      pool.fits ? " fits" : " does not fit",
      pool.reason && [": ", prose(pool.reason)],
    );
  const content = [
    lines.map((line) => h("p", null, prose(line))),
    pools.length > 0 && h("ul", null, pools.map(prospect)),
  ];
  return section(title, h("div", { class: "card reasons" }, content));
}

// The columns of rows that may have an attempt.
function attemptColumns(attemptOf) {
  const columns = [
    ["Pool", (attempt) => poolLink(attempt.pool), "minor"],
    ["Node", (attempt) => listed(attempt.nodes)],
    ["Native id", (attempt) => attempt.native_id, "minor"],
    ["Started", (attempt) => when(attempt.started_at), "figure minor"],
    ["Time", runTime, "figure"],
    ["CPU time", (attempt) => attempt.cpu_s !== null && duration(attempt.cpu_s), "figure minor"],
    ["Peak memory", (attempt) => size(attempt.peak_memory_mib), "figure minor"],
    ["Reason", (attempt) => attempt.reason && sentence(attempt.reason), "prose minor"],
  ];
  return columns.map(([head, cell, kind]) => [head, (row) => attemptOf(row) && cell(attemptOf(row)), kind]);
}

function tasks(visit, id) {
  return visit.live(async () => {
    const page = await get(`jobs/${id}/tasks`, {
      states: statesOf(visit),
      limit: PAGE_ROWS,
      cursor: visit.cursor("tasks"),
    });
    const columns = [
      ["Task", (row) => link(`/jobs/${id}.${row.task}`, `${id}.${row.task}`)],
      ["Name", (row) => row.dag_node && named(row.dag_node), "name"],
      ["State", (row) => badge(row.state)],
      ...attemptColumns((row) => row.attempt),
    ];
    return [table("Tasks", page.items, (row) => row.task, columns, "No task matches."), pager(visit, "tasks", page)];
  });
}

function attempts(visit, id, task) {
  return visit.live(async () => {
    const page = await get(`jobs/${id}/attempts`, { task, limit: PAGE_ROWS, cursor: visit.cursor("attempts") });
    const state = (row) => badge(row.state === "exited" ? (row.exit_code ? "failed" : "done") : row.state);
    const listing = table("Attempts", page.items, (row) => row.attempt, [
      ["State", state],
      ...attemptColumns((row) => row),
    ]);
    return page.items.length > 0 && section("Attempts", listing, pager(visit, "attempts", page));
  });
}
