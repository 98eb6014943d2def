"""Saying in sbatch's terms which nodes a job may land on."""

import re

from anyq import hostlist
from anyq.pools.adapter import JobRefused, NativeRequest
from anyq.pools.slurm.cluster import Cluster


def placement(job: NativeRequest, cluster: Cluster, node_count: int, may_constrain: bool) -> dict[str, str]:
    """The options `partition`, and `constraint` and `exclude` where they are needed."""
    partitions: dict[str, None] = {}
    allowed: set[str] = set()
    for name, names in job.nodes.items():
        queue = cluster.classes[name].queue if name in cluster.classes else None
        if queue and names and int(cluster.partitions[queue].get("MinNodes", 0)) <= node_count:
            partitions[queue] = None
            allowed.update(cluster.nodes.keys() & names)
    if not allowed:
        raise JobRefused("no partition that takes a job of this size has a node that fits it")

    others = {n.name for n in cluster.nodes.values() if partitions.keys() & n.partitions} - allowed
    options = {"partition": ",".join(partitions)}
    if may_constrain:
        constraint, others = _constrain(job, cluster, allowed, others)
        if constraint:
            options["constraint"] = constraint
    if others:
        options["exclude"] = hostlist.compress(others)
    return options


def _constrain(job: NativeRequest, cluster: Cluster, allowed: set[str], others: set[str]) -> tuple[str, set[str]]:
    """A constraint that admits every allowed node, and those of the others that it admits too."""
    kinds = {cluster.nodes[name].features for name in allowed}
    present = {feature for kind in kinds for feature in kind if re.fullmatch(r"[\w.-]+", feature)}
    common = present.intersection(*kinds)
    distinctive = present.difference(*(cluster.nodes[name].features for name in others))
    asked = {feature for feature in present if f'"{feature.lower()}"' in (job.requirements or "").lower()}

    def admits(operator: str, features: set[str], held: tuple[str, ...]) -> bool:
        return features.issubset(held) if operator == "&" else not features.isdisjoint(held)

    # The features that the user named come first, and appear even where the partition alone would do.
    named = [("&", asked & common), ("|", asked)]
    derived = [("&", asked & common | set(sorted(distinctive & common)[:1])), ("&", common), ("|", distinctive)]
    fallback = ("", others)
    for operator, features in named + (derived if others else []):
        if features and all(admits(operator, features, kind) for kind in kinds):
            admitted = {name for name in others if admits(operator, features, cluster.nodes[name].features)}
            constraint = operator.join(sorted(features))
            if not admitted:
                return constraint, admitted
            if not fallback[0] and (operator, features) in named:
                fallback = (constraint, admitted)
    return fallback
