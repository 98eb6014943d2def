"""Changes any number of jobs by their imitated ids."""

from __future__ import annotations

from anyq.client.api import environment_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from anyq.client.api import Client

_TARGETS_PER_REQUEST = 500


def refusals(client: Client, order: dict[str, Any], targets: list[Any]) -> list[Any]:
    """For each target, None or why not. The last go first: in a listing they are the newest, and would take room."""
    order = order | environment_for(order["verb"])
    answers = [
        client.call("POST", "/imitated/actions", order | {"targets": targets[start : start + _TARGETS_PER_REQUEST]})
        for start in reversed(range(0, len(targets), _TARGETS_PER_REQUEST))
    ]
    return [each for some in reversed(answers) for each in some]
