"""`condor_q`."""

from __future__ import annotations

import os
import time
from collections import Counter

from anyq.client.api import Client
from anyq.compat.htcondor import attributes, tables
from anyq.compat.htcondor.schedd import Queue
from anyq.compat.htcondor.words import Words, selected_by
from anyq.printable import masked

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

USAGE = """Usage: condor_q [<cluster> | <cluster>.<proc> | <owner>]... [options]
    This is anyq's condor_q. [options] are
	-allusers, -submitter <owner>	whose jobs
	-constraint <expr>		only jobs that match
	-idle, -run, -hold		only jobs in that state
	-batch, -nobatch, -totals	a line for each cluster, for each job, or none
	-af[:jlhVr,tng] <attr>...	print these attributes
	-format <fmt> <attr>		print one in this format
	-long, -json			print whole ads, or those named by -attributes X,Y
	-limit <count>			list at most this many jobs
	-analyze, -better-analyze	say why they wait"""
_STATES = (("idle", 3, 1), ("run", 1, 2), ("hold", 2, 5), ("held", 3, 5))


class _Wishes:
    def __init__(self, arguments: list[str]) -> None:
        self.selection: Json = {"ids": [], "owners": [], "of_all": False, "status": None}
        self.view, self.options = "batch", ""
        self.limit: int | None = None
        self.names: list[str] = []
        self.formats: list[tuple[str, str]] = []
        words = Words(arguments, USAGE, "Error: unrecognized argument {}")
        for word in words:
            if not words.is_option or words.means("submitter", 3):
                for key, more in selected_by(words.value() if words.is_option else word).items():
                    self.selection[key] += more
            elif not self._narrows(words) and not self._chooses_view(words):
                raise words.refusal()
        if self.view == "batch" and self.selection["status"]:
            self.view = "nobatch"

    def _narrows(self, words: Words) -> bool:
        if words.means("allusers", 2) or words.means("global", 1):
            self.selection["of_all"] |= words.means("allusers", 2)
        elif words.means("constraint"):
            earlier, text = self.selection.get("constraint"), words.expression()
            self.selection["constraint"] = f"({earlier}) && ({text})" if earlier else text
        elif words.means("limit", 3):
            self.limit = words.count()
        elif status := next((status for name, least, status in _STATES if words.means(name, least)), None):
            self.selection["status"] = status
        else:
            return False
        return True

    def _chooses_view(self, words: Words) -> bool:
        if words.means("af", 2) or words.means("autoformat", 5):
            self.view, self.options = "af", words.word.partition(":")[2]
            self.names += attributes.require_names(words.values())
        elif words.means("format"):
            self.view = "format"
            self.formats.append((words.value(), attributes.require_names([words.value()])[0]))
        elif words.means("analyze", 3) or words.means("better-analyze", 3):
            self.view = "analyze"
        elif words.means("attributes", 2):
            self.names += words.value().replace(",", " ").split()
        elif view := next((each for each in ("long", "json", "totals") if words.means(each)), None):
            self.view = view
        elif words.means("nobatch", 3) or words.means("batch", 2):
            self.view = ("batch" if words.means("batch") else "nobatch") if self.view.endswith("batch") else self.view
        else:
            return words.means("wide") or words.means("dag", 2)
        return True


def main(words: list[str]) -> int:
    wishes = _Wishes(words)
    client, has_ads = Client(), wishes.view not in ("batch", "totals", "analyze")
    has_totals = wishes.view in ("batch", "nobatch", "totals")
    queue = Queue(client, wishes.selection | {"with_ads": has_ads, "with_counts": has_totals}, wishes.limit)
    ads = queue.ads
    if wishes.view == "analyze":
        for cluster in queue.clusters[: wishes.limit]:
            print(*_analysis(client, cluster), "", sep="\n")
    elif wishes.view == "af":
        print(attributes.autoformat(ads, wishes.names, wishes.options), end="")
    elif wishes.view == "format":
        print(attributes.formatted(ads, wishes.formats), end="")
    elif wishes.view in ("long", "json"):
        print((attributes.long if wishes.view == "long" else attributes.as_json)(ads, wishes.names), end="")
    else:
        print(*_report(wishes, queue), sep="\n")
    return 0


def _analysis(client: Client, cluster: Json) -> list[str]:
    (first, last), *others = cluster["processes"]
    task = first if first == last and not others and not cluster["is_whole"] else None
    view = client.call("GET", f"/jobs/{cluster['job']}/why", task=task)
    heading = f"-- Cluster {cluster['cluster']}, anyq's job {cluster['job']}, is {view['state']}"
    pools = [f"  {pool['name']}: {pool['reason']}" for pool in view["pools"] if pool["reason"]]
    return [heading, *map(masked, [*view["reasons"], *pools])]


def _report(wishes: _Wishes, queue: Queue) -> list[str]:
    selection, host = wishes.selection, os.uname().nodename
    lines = ["", "", f"-- Schedd: anyq : <{host}> @ {time.strftime('%m/%d/%y %H:%M:%S')}"]
    if wishes.view == "batch":
        lines += [*tables.batches(queue.clusters[: wishes.limit]), ""]
    elif wishes.view == "nobatch":
        lines += tables.jobs(queue.ads, selection["status"])
        if selection["status"] in (1, 2):
            return lines
        lines.append("")
    lines.append(tables.totals("query", sum((each["counts"] for each in queue.clusters), Counter())) + " ")
    if not (selection["ids"] or selection["owners"] or selection["of_all"]):
        lines.append(tables.totals(f"{queue.user}@{host}", queue.own_counts) + " ")
    return [*lines, tables.totals("all users", queue.all_counts), ""]
