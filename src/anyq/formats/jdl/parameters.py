"""Parametric jobs. gLite and DIRAC spell them alike, and count them differently."""

from __future__ import annotations

import re

from anyq.formats.submission import shown

TYPE_CHECKING = False
if TYPE_CHECKING:
    from anyq.formats.jdl.syntax import Record, Value

    Row = dict[str, str]  # What stands for each mark in one task.

MAX_ROWS = 200_000
MARK = re.compile(r"_PARAM_|%s|%n|%\(\w{1,200}\)s")
_GLITE_ONLY = {
    *("type", "requirements", "rank", "virtualorganisation", "retrycount", "shallowretrycount", "myproxyserver"),
    *("cpunumber", "smpgranularity", "datarequirements", "outputsandboxbasedesturi", "perusalfileenable"),
}
_DIRAC_ONLY = {
    *("site", "bannedsites", "tags", "cputime", "jobname", "jobgroup", "platform", "gridce", "loglevel"),
    *("numberofprocessors", "minnumberofprocessors", "parameterfactor", "outputpath"),
}


def is_dirac(fields: Record) -> bool | None:
    """None if the file could be either's. The marks for a parameter count for more than other signs."""
    texts = [text for key, value in fields.items() if not is_parameter(key) for text in value.texts()]
    if any("_PARAM_" in text for text in texts):
        return False
    if "parameters" in fields and any(MARK.search(text) for text in texts):
        return True
    is_parametric = "jobtype" in fields and fields["jobtype"].text.lower() == "parametric"
    glite = is_parametric or not _GLITE_ONLY.isdisjoint(fields)
    dirac = not _DIRAC_ONLY.isdisjoint(fields) or any("." in key for key in fields)
    return None if glite == dirac else dirac


def is_parameter(key: str) -> bool:
    return key.partition(".")[0] in ("parameters", "parameterstart", "parameterstep", "parameterfactor")


def rows(fields: Record, dirac: bool | None) -> tuple[list[Row], range | None]:
    """One for each task, and gLite's numbers if they can be the tasks' indices."""
    stated = [value for key, value in fields.items() if is_parameter(key)]
    if not stated:
        if "jobtype" in fields and fields["jobtype"].text.lower() == "parametric":
            raise fields["jobtype"].error("a parametric job needs Parameters")
        return [{}], None
    total = fields.get("parameters")
    if total is None and not any(key.startswith("parameters.") for key in fields):
        raise stated[0].error("there is no Parameters to go with it")
    if total is None or dirac:
        return _dirac_rows(fields), None
    if total.items is not None:
        return [{"_PARAM_": item.string()} for item in _items(total)], None
    start, step = (fields.get(key) for key in ("parameterstart", "parameterstep"))
    numbers = range(start.count(least=-(2**31)) if start else 0, total.count(), step.count() if step else 1)
    if dirac is None and len(numbers) != total.count():
        raise total.error(
            f"it is ambiguous: gLite makes {len(numbers):,} jobs of this, and DIRAC {total.count():,}; "
            'use _PARAM_ or JobType = "Parametric" for gLite, or %s for DIRAC'
        )
    _check_count(total, len(numbers))
    return [{"_PARAM_": str(number)} for number in numbers], numbers if numbers.start >= 0 else None


def _dirac_rows(fields: Record) -> list[Row]:
    lists = {key: value for key, value in fields.items() if key.partition(".")[0] == "parameters"}
    first = next(iter(lists.values()))
    count = first.count() if first.items is None else len(first.items)
    _check_count(first, count)
    columns: dict[str, list[str]] = {}
    for key, value in fields.items():
        suffix = "".join(key.partition(".")[1:])
        mark = f"%({suffix[1:]})s" if suffix else "%s"
        if key in lists and (value.count() if value.items is None else len(value.items)) != count:
            raise value.error(f"it gives another number of jobs than the {count:,} of {first.name}")
        if is_parameter(key) and mark not in columns:
            if (len(columns) + 1) * count > 10 * MAX_ROWS:
                raise value.error(f"the job has more than {10 * MAX_ROWS:,} values of parameters")
            listed = lists.get("parameters" + suffix)
            is_listed = listed and listed.items is not None
            columns[mark] = _column(listed) if listed and is_listed else _sequence(fields, suffix, count, value)
    width = len(str(count - 1))
    columns["%n"] = [str(n).zfill(width) for n in range(count)]
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _column(value: Value) -> list[str]:
    """An item that is a list stands for several words, or for several files of a sandbox."""
    return [item.text if item.items is None else "\n".join(item.strings()) for item in _items(value)]


def _sequence(fields: Record, suffix: str, count: int, origin: Value) -> list[str]:
    number, step, factor = (
        fields[key + suffix].number() if key + suffix in fields else usual
        for key, usual in (("parameterstart", 1), ("parameterstep", 0), ("parameterfactor", 1))
    )
    number = float(number) if isinstance(step + factor, float) else number
    column = []
    for _ in range(count):
        if abs(number) > 1e30:
            raise origin.error("the parameter grows beyond 1e30")
        column.append(str(number))
        number = number * factor + step
    return column


def _items(value: Value) -> list[Value]:
    items = value.items or []
    _check_count(value, len(items))
    if record := next((item for item in items if item.fields is not None), None):
        raise record.error("a parameter cannot be a record")
    return items


def _check_count(value: Value, count: int) -> None:
    if not count:
        raise value.error(f"it makes no job{f' of {shown(value.text)}' if value.text else ''}")
    if count > MAX_ROWS:
        raise value.error(f"it makes more than {MAX_ROWS:,} jobs; use --array and $ANYQ_TASK_ID for more")


def filled(text: str, row: Row) -> str:
    if not row or ("%" not in text and "_PARAM_" not in text):
        return text
    return MARK.sub(lambda found: row.get(found[0] if found[0] in row else found[0].lower(), found[0]), text)
