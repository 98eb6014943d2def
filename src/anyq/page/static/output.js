// A task's output, as it grows.

import { get } from "./api.js";
import { h } from "./dom.js";
import { choice, empty, faint, link, prose } from "./parts.js";
import { bytes } from "./words.js";

const STREAMS = { stdout: "Standard output", stderr: "Errors" };
const EVERY_MS = 1000;
const SHOWN_BYTES = 2 ** 17;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))/g;

// As a terminal would leave it: without colour codes, and with only the last state of a progress bar.
function plain(text) {
  const last = (line) => line.split("\r").findLast(Boolean) ?? "";
  return text.replace(ESCAPES, "").split("\n").map(last).join("\n");
}

class Tail {
  constructor(pane) {
    this.pane = pane;
    this.begin(null, 0);
  }

  begin(source, offset) {
    Object.assign(this, { source, offset, skipped: offset, decoder: new TextDecoder(), open: "" });
    this.lines = new Text();
    this.lastLine = new Text();
    this.pane.replaceChildren(this.lines, this.lastLine);
  }

  async catchUp(id, query, end) {
    const source = JSON.stringify(query);
    if (source !== this.source || end < this.offset || end - this.skipped > 4 * SHOWN_BYTES) {
      this.begin(source, Math.max(0, end - SHOWN_BYTES));
    }
    if (end > this.offset) this.add(atob(await get(`jobs/${id}/output`, { ...query, offset: this.offset })));
  }

  add(binary) {
    const { pane } = this;
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 30;
    const bytes = Uint8Array.from(binary, (each) => each.charCodeAt(0));
    const text = this.open + this.decoder.decode(bytes, { stream: true });
    const cut = text.lastIndexOf("\n") + 1;
    this.offset += bytes.length;
    this.open = text.slice(cut);
    this.lines.appendData(plain(text.slice(0, cut)));
    this.lastLine.data = plain(this.open);
    if (isAtEnd) pane.scrollTop = pane.scrollHeight;
  }
}

// Of an array, one task's: the first that runs, or else has failed, or else is done.
async function telling(id, counts) {
  const states = ["running", "failed", "done"].find((each) => counts[each]);
  return states && (await get(`jobs/${id}/tasks`, { states, limit: 1 })).items[0]?.task;
}

function streamsOf(attempt) {
  const kept = Object.keys(STREAMS).filter((each) => attempt?.[each] && attempt[each] !== "/dev/null");
  return attempt?.stdout === attempt?.stderr ? kept.slice(0, 1) : kept;
}

// `countsNow` gives the job's tasks by state.
export function output(visit, id, chosen, isMany, countsNow) {
  const pane = h("pre", { class: "output", tabindex: 0, role: "region", "aria-label": "Output", hidden: true });
  const tail = new Tail(pane);
  let task = chosen;
  const draw = async () => {
    if (isMany) task ??= await telling(id, countsNow());
    const { attempt, is_own } = await get(`jobs/${id}/status`, { task });
    const streams = streamsOf(attempt);
    pane.hidden = !is_own || !streams.length;
    if (!is_own) return empty("Only its owner may read its output.");
    if (!streams.length) return empty(attempt?.started_at ? "Its output is discarded." : "Nothing has started yet.");
    const query = (stream) => ({ task: attempt.task, attempt: attempt.attempt, stream });
    const measured = async (stream) => [stream, await get(`jobs/${id}/output/size`, query(stream))];
    const sizes = Object.fromEntries(await Promise.all(streams.map(measured)));
    const wanted = streams.find((each) => each === visit.query.stream);
    const stream = wanted ?? streams.find((each) => sizes[each]) ?? streams[0];
    await tail.catchUp(id, query(stream), sizes[stream]);
    const label = isMany || chosen !== null ? `${id}.${task}` : id;
    const options = Object.fromEntries(streams.map((each) => [each, `${STREAMS[each]}, ${bytes(sizes[each])}`]));
    return h(
      "div",
      { class: "filters" },
      streams.length > 1 && choice("Stream", options, stream, (each) => visit.set({ stream: each })),
      isMany && faint("Of task ", link(`/jobs/${label}`, label), "; choose another below."),
      tail.skipped > 0 && faint(prose(`Only the end is shown; \`anyq logs ${label}\` prints all.`)),
      streams.length === 1 && !tail.offset && faint("It has written nothing."),
    );
  };
  return h("section", null, h("h2", null, "Output"), visit.live(draw, EVERY_MS), pane);
}
