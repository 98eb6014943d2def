"""The server's queue, put together from its pages."""

from __future__ import annotations

from collections import Counter

from anyq.errors import InputError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.client.api import Client

    Json = dict[str, Any]

MAX_ADS = 100_000


class Queue:
    def __init__(self, client: Client, selection: Json, most_ads: int | None = None) -> None:
        self.clusters: list[Json] = []
        self.ads: list[dict[str, str]] = []
        self.own_counts, self.all_counts = Counter[str](), Counter[str]()
        query = dict(selection)
        while True:
            page = client.call("POST", "/imitated/clusters", query)
            self.user: str = page["user"]
            self.own_counts.update(page["own_counts"])
            self.all_counts.update(page["all_counts"])
            if page["next"] and most_ads is None:
                client.ask_ahead("POST", "/imitated/clusters", query | {"cursor": page["next"]})
            for cluster in page["clusters"]:
                self._add(cluster)
            if most_ads is not None and len(self.ads) >= most_ads:
                del self.ads[most_ads:]
                query["with_ads"] = False
                if not query["with_counts"]:
                    return
            if len(self.ads) > MAX_ADS:
                raise InputError(f"that is more than {MAX_ADS:,} jobs to list one by one; name a cluster, or a state")
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def _add(self, cluster: Json) -> None:
        self.ads += cluster.pop("ads")
        cluster["counts"] = Counter(cluster["counts"])
        if self.clusters and self.clusters[-1]["job"] == cluster["job"]:
            for name in ("counts", "processes", "spans"):
                self.clusters[-1][name] += cluster[name]
        else:
            self.clusters.append(cluster)
