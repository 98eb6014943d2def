"""condor_rm, condor_hold and condor_release, which differ only in their words."""

from __future__ import annotations

import sys

from anyq.client.api import Client
from anyq.compat.htcondor.schedd import Queue
from anyq.compat.htcondor.words import Words, selected_by
from anyq.compat.orders import refusals

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

_IDLE, _HELD = 1, 5
_USAGE = """Usage: {0} [cluster.proc | cluster | user | -constraint <expr>]...
       {0} -all
    This is anyq's {0}."""


class Action:
    def __init__(self, command: str, verb: str, their_verb: str, participle: str) -> None:
        self._usage, self._verb = _USAGE.format(command), verb
        self._their_verb, self._participle = their_verb, participle
        self._status = {"hold": _IDLE, "release": _HELD}.get(verb)

    def main(self, arguments: list[str]) -> int:
        targets: list[tuple[Json, str]] = []
        words = Words(arguments, self._usage, "Unrecognized option: {}")
        for word in words:
            if words.means("all"):
                targets.append(({"of_all": True}, ""))
            elif words.means("constraint"):
                targets.append(
                    ({"of_all": True, "constraint": (text := words.expression())}, f" matching constraint ({text})")
                )
            elif words.means("held", 3) and self._verb == "cancel":
                self._status = _HELD
            elif words.means("reason"):
                words.value()
            elif words.is_option:
                raise words.refusal()
            else:
                selection = selected_by(word)
                targets.append(
                    (selection, f" in cluster {word.rstrip('.')}" if "ids" in selection else f' of user "{word}"')
                )
        if not targets:
            raise words.refusal("You did not specify any jobs")
        client = Client()
        outcomes = [self._carry_out(client, *target) for target in targets]
        return int(not all(outcomes))

    def _carry_out(self, client: Client, selection: Json, which: str) -> bool:
        found = Queue(client, selection | {"status": self._status, "with_counts": False}).clusters
        if forbidden := self._order(client, found):
            print(f"\nPermission denied to {self._their_verb} jobs in cluster {forbidden[0]}", file=sys.stderr)
            return False
        number, process = selection.get("ids", [(0, None)])[0]
        if process is not None and found:
            print(f"Job {number}.{process} {self._participle}")
        elif process is not None:
            print(f"\nJob {number}.{process} {self._obstacle(client, selection)}", file=sys.stderr)
        elif found:
            print(f"All jobs{which} have been {self._participle}")
        else:
            print(f"\nCouldn't find/{self._their_verb} all jobs{which}", file=sys.stderr)
        return bool(found)

    def _order(self, client: Client, clusters: list[Json]) -> list[int]:
        """Return the clusters that were refused."""
        targets = [{"id": each["cluster"], "spans": None if each["is_whole"] else each["spans"]} for each in clusters]
        answers = refusals(client, {"verb": self._verb}, targets)
        return [each["id"] for each, refusal in zip(targets, answers, strict=True) if refusal == "forbidden"]

    def _obstacle(self, client: Client, selection: Json) -> str:
        found = Queue(client, selection | {"with_counts": False}).clusters if self._status else []
        if not found:
            return "not found"
        if self._verb != "hold":
            return f"not held to be {'released' if self._verb == 'release' else 'removed'}"
        return "already held" if found[0]["counts"].get("held") else "is running, and anyq holds only jobs that wait"
