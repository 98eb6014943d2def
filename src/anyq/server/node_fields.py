"""The fields of a DAG's templates that follow from how far it has come. Agents never see them."""

import re
from typing import Any

from anyq.agent.recipe import Json
from anyq.core import ranges
from anyq.core.flow import Flow

NAMES = "alias|dag|retry|return|success|dag_status|failed_count"
_FIELD = re.compile(rf"\{{(?:{NAMES})(?::\d+)?\}}")
_BRACE_OR_FIELD = re.compile(r"\{\{|\}\}|" + _FIELD.pattern)


def values(flow: Flow | None, node: int) -> Json:
    flow = flow or Flow()
    status = flow.returns.get(node, 0)
    return {
        "retry": flow.tries.get(node, 0),
        "return": status,
        "success": str(not status),
        "dag_status": 3 if flow.aborted_by is not None else 2 if flow.failed_nodes else 0,
        "failed_count": ranges.size(flow.failed_nodes),
    }


def filled(command: Json, known: Json) -> Json:
    """Those keys of the command that have such fields."""

    def fill(value: Any) -> Any:
        if isinstance(value, str):
            return _BRACE_OR_FIELD.sub(lambda found: found[0].format_map(known) if found[0][2:] else found[0], value)
        if isinstance(value, dict):
            return {fill(key): fill(each) for key, each in value.items()}
        return list(map(fill, value)) if isinstance(value, list) else value

    return {key: fill(value) for key, value in command.items() if _FIELD.search(repr(value))}
