"""Matches a job ad against all nodes, evaluating each clause once for each distinct value of what it reads."""

import math
from functools import cache, lru_cache
from typing import Any

import classad2
import htcondor2  # type: ignore[import-untyped]  # noqa: F401 - It turns on HTCondor's own scoping and functions.
import numpy as np
from numpy.typing import NDArray

from anyq.adtext import quote
from anyq.limits import MAX_EXPRESSION_CHARS
from anyq.matching.clauses import MAX_NESTING, attributes, is_one_expression, nesting, reads, split
from anyq.matching.columns import Column, Columns
from anyq.matching.messages import Clause, Compare, Evaluate, Evaluated, Inspect, Inspected, Match, Matched, Value
from anyq.nodes import Ad

MAX_CACHED_VALUES = 500_000
GIVING_UP = classad2.ClassAdException  # As the library does where operators or references go about 1,000 deep.


@lru_cache(maxsize=50_000)
def parse(text: str) -> Any:
    """The library's tree, or None if the text is not an expression."""
    try:
        return classad2.ExprTree(f"({text}\n)") if is_one_expression(text) and "\0" not in text else None
    except classad2.ClassAdException:
        return None


def _classad(names: tuple[str, ...], texts: tuple[str | None, ...]) -> Any:
    ad = classad2.ClassAd()
    for name, text in zip(names, texts, strict=True):
        if text is not None:
            ad[name] = _tree(text)
    return ad


def _tree(text: str) -> Any:
    tree = parse(text)
    return parse("error") if tree is None else tree


def _number(text: str, mine: Any, target: Any) -> float | None:
    """Booleans count as 0 and 1, as they do in Requirements and Rank."""
    # Only a number is ever converted: a list could be huge, and a string need not be valid UTF-8.
    result = _tree(f"real(({text}\n) * 1)").eval(mine, target)
    return result if isinstance(result, float) else None


def number_in(ad: Ad, expression: str) -> float | None:
    value = _number(expression, _classad(tuple(ad), tuple(ad.values())), classad2.ClassAd())
    return value if value is not None and math.isfinite(value) else None


def inspect(question: Inspect) -> Inspected:
    if too_deep := {name: depth for name, text in question.ad.items() if (depth := nesting(text)) > MAX_NESTING}:
        return Inspected([], too_deep, {})
    malformed = [name for name, text in question.ad.items() if parse(text) is None]
    return Inspected(malformed, {}, {name: number_in(question.ad, name) for name in question.numbers})


def evaluate(question: Evaluate) -> Evaluated:
    ad = _classad(tuple(question.ad), tuple(question.ad.values()))
    is_volatile = any(reads(text).volatile for text in (*question.expressions, *question.ad.values()))
    return Evaluated([_value(_tree(text), ad) for text in question.expressions], is_volatile)


def _value(tree: Any, ad: Any) -> Value:
    try:
        result = tree.eval(ad, classad2.ClassAd())
        if isinstance(result, classad2.Value):
            return Value(result.name.lower())
        if isinstance(result, str):
            value = Value(quote(result[: MAX_EXPRESSION_CHARS + 1]), result)
        elif isinstance(result, int | float) and math.isfinite(result):
            value = Value(str(result).lower(), result)
        else:
            value = Value(repr(tree.simplify(ad)))
    except UnicodeError:
        return Value("error")
    return value if len(value.text) <= MAX_EXPRESSION_CHARS else Value("error")


def compare(question: Compare) -> list[bool]:
    """Ads that are the same in all that the expression reads are evaluated once."""
    found, kinds = reads(question.expression), []
    for ad in question.ads:
        read = {name: text for name, text in ad.items() if name.lower() in found.names}
        is_plain = not found.anything and all(reads(text).names <= {"true", "false"} for text in read.values())
        kinds.append((tuple(read.items()) if is_plain else None, tuple(ad.items())))

    @cache
    def holds(mine: tuple[tuple[str, str], ...], theirs: tuple[tuple[str, str], ...]) -> bool:
        ads = (_classad(tuple(dict(each)), tuple(dict(each).values())) for each in (mine, theirs))
        return bool(_number(question.expression, *ads))

    answers = []
    for first, second in question.pairs:
        (mine, my_whole), (theirs, their_whole) = kinds[first], kinds[second]
        answers.append(holds(my_whole, their_whole) if mine is None or theirs is None else holds(mine, theirs))
    return answers


class Evaluator:
    def __init__(self) -> None:
        self.nodes = Columns()
        self._values: dict[object, dict[tuple[str | None, ...], float]] = {}
        self._cached = 0
        self._is_volatile = False

    def match(self, question: Match) -> Matched:
        job, explain = {name.lower(): text for name, text in question.job.items()}, question.explain
        self._is_volatile = False
        if self._cached > MAX_CACHED_VALUES:
            self._values, self._cached = {}, 0
        everywhere = self.nodes.present
        scopes = [(text, True, everywhere) for text in split(job.get("requirements", "undefined"))]
        for text, rows in self._node_expressions("requirements", "undefined"):
            scopes += [(clause, False, rows) for clause in split(text)]
        matches, clauses = everywhere.copy(), []
        for text, of_job, rows in scopes:
            fails = rows & (self._evaluate(text, of_job, job, rows) == 0)
            matches &= ~fails
            if explain and fails.any():
                names = [name for name in attributes(text) if of_job and name.lower() not in job]
                values = {name: self._distinct(name.lower(), fails) for name in names}
                clauses.append(Clause(text, of_job, fails.tobytes(), values))
        rank = self._evaluate(job["rank"], True, job, matches) if "rank" in job else np.zeros(0)
        node_rank = np.zeros(self.nodes.size)
        for text, rows in self._node_expressions("rank", "0"):
            node_rank += np.where(rows, self._evaluate(text, False, job, rows & matches), 0)
        site_rank = self._evaluate(question.rank, True, job, matches) if question.rank else np.zeros(0)
        ranks = [np.nan_to_num(each).tobytes() if each.any() else None for each in (rank, node_rank, site_rank)]
        drainable = (
            (self._evaluate(question.drainable, False, job, matches) != 0).tobytes() if question.drainable else None
        )
        order = (number_in(job, question.order) or 0) if question.order else 0
        self._is_volatile |= bool(question.order) and self._closure(question.order or "", job)[1]
        return Matched(matches.tobytes(), ranks[0], ranks[1], self._is_volatile, clauses, order, ranks[2], drainable)

    def _node_expressions(self, name: str, default: str) -> list[tuple[str, NDArray[np.bool_]]]:
        column = self.nodes.by_name.get(name)
        if column is None:
            return [(default, self.nodes.present)]
        codes = np.unique(column.codes[self.nodes.present]).tolist()
        return [(column.texts[code] or default, self.nodes.present & (column.codes == code)) for code in codes]

    def _distinct(self, name: str, rows: NDArray[np.bool_]) -> list[str]:
        column = self.nodes.by_name.get(name) or Column(self.nodes.size)
        return [column.texts[code] or "undefined" for code in np.unique(column.codes[rows])[:5].tolist()]

    def _closure(self, text: str, job: Ad) -> tuple[set[str], bool]:
        """Every name that evaluating `text` may look up, in either ad, and whether the value may change by itself."""
        names: set[str] = set()
        volatile, todo = False, [reads(text)]
        while todo:
            found = todo.pop()
            volatile |= found.volatile
            if found.anything:
                return {*job, *self.nodes.by_name}, True
            for name in found.names - names:
                names.add(name)
                todo += [reads(job[name])] if name in job else []
                todo += [self.nodes.by_name[name].reads] if name in self.nodes.by_name else []
        return names, volatile

    def _evaluate(self, text: str, of_job: bool, job: Ad, rows: NDArray[np.bool_]) -> NDArray[np.float64]:
        """The value on each of `rows`, as a number: 0 if it is none. Other rows get any value."""
        names, volatile = self._closure(text, job)
        self._is_volatile |= volatile
        job_names = tuple(sorted(names & job.keys()))
        job_texts = tuple(job[name] for name in job_names)
        node_names = tuple(sorted(names & self.nodes.by_name.keys()))
        known = {} if volatile else self._values.setdefault((text, of_job, job_names, job_texts, node_names), {})
        examples, kind = self.nodes.kinds(node_names)
        values, job_ad = np.zeros(len(examples)), None
        wanted = np.zeros(len(examples), np.bool_)
        wanted[kind[rows]] = True
        for each in np.flatnonzero(wanted).tolist():
            node_texts = self.nodes.texts(node_names, examples[each])
            if node_texts not in known:
                job_ad = _classad(job_names, job_texts) if job_ad is None else job_ad
                node_ad = _classad(node_names, node_texts)
                known[node_texts] = _number(text, *((job_ad, node_ad) if of_job else (node_ad, job_ad))) or 0.0
                self._cached += 1
            values[each] = known[node_texts]
        return values[kind]
