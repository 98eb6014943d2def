"""A pool's node classes, gathered so that a shape is tried on many at once. Every agent is a class of its own."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from anyq.core.capacity import UNSTATED, Numbers
from anyq.nodes import NodeClass


class Family(Struct):
    """Classes that can turn a shape away for the same reasons only, apart from their sizes."""

    largest: NodeClass  # With the most that any has of each resource.
    rows: Numbers
    capacity: dict[str, Numbers]  # For each of `rows`.


def families_of(classes: list[NodeClass], class_rows: list[Numbers]) -> list[Family]:
    members: dict[object, list[int]] = {}
    for number, kind in enumerate(classes):
        terms = (kind.queue, kind.charge, kind.lease, kind.max_time_s, kind.max_nodes, kind.ad.get("ContainerRuntimes"))
        members.setdefault(terms, []).append(number)
    return [_family([classes[n] for n in each], [class_rows[n] for n in each]) for each in members.values()]


def _family(classes: list[NodeClass], class_rows: list[Numbers]) -> Family:
    counts, unstated = list(map(len, class_rows)), {"disk_mib": UNSTATED}
    amounts = {}
    for name in set(unstated).union(*(kind.capacity for kind in classes)):
        usual = unstated.get(name, 0)
        amounts[name] = [kind.capacity.get(name, usual) for kind in classes]
    largest = replace(classes[0], capacity={name: max(each) for name, each in amounts.items()})
    capacity = {name: np.repeat(np.array(each, np.int64), counts) for name, each in amounts.items()}
    return Family(largest, np.concatenate(class_rows), capacity)
