"""Matches a job ad against all nodes, evaluating each clause once for each distinct value of what it reads."""

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import classad2
import htcondor2  # type: ignore[import-untyped]  # noqa: F401 - It turns on HTCondor's own scoping and functions.
import numpy as np
from numpy.typing import NDArray

from anyq.adtext import quote
from anyq.limits import MAX_EXPRESSION_CHARS
from anyq.matching.clauses import MAX_NESTING, SCOPES, attributes, is_literal, is_one_expression, nesting, reads, split
from anyq.matching.columns import Column, Columns, Rows
from anyq.matching.messages import (
    Clause,
    Compare,
    Evaluate,
    Evaluated,
    Inspect,
    Inspected,
    Match,
    Matched,
    Ranks,
    Value,
)
from anyq.nodes import Ad

Mask = NDArray[np.bool_]
Values = NDArray[np.float64]
Asked = tuple[str, bool, tuple[str, ...], tuple[str | None, ...], tuple[str, ...]]

MAX_CACHED_VALUES = 500_000
MAX_CACHED_ARRAY_BYTES = 256 * 2**20
MAX_VARIANTS = 64  # Of an attribute that is looked into for its clauses.
RESERVED = {*SCOPES, "true", "false", "undefined", "error"}
GIVING_UP = classad2.ClassAdException  # As the library does where operators or references go about 1,000 deep.


@lru_cache(maxsize=50_000)
def parse(text: str) -> Any:
    """The library's tree, or None if the text is not an expression."""
    try:
        is_whole = is_literal(text) or is_one_expression(text)
        return classad2.ExprTree(f"({text}\n)") if is_whole and "\0" not in text else None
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


class Closure(NamedTuple):
    """What evaluating an expression may look up."""

    names: frozenset[str]
    volatile: bool
    anything: bool


class Evaluator:
    def __init__(self) -> None:
        self.nodes = Columns()
        self._values: dict[object, dict[tuple[str | None, ...], float]] = {}
        self._kind_values: dict[Asked, tuple[Values, Mask, Rows]] = {}  # With which are unknown, and rows' kinds.
        self._cached = 0
        self._is_volatile = False
        self._computed: set[str] = set()  # The attributes of the present job that may read others.
        self.forget_nodes()

    def forget_nodes(self) -> None:
        """This holds only until the nodes change, but for the values of what reads no attribute that has."""
        self._version = self.nodes.version
        self._closures: dict[str, Closure] = {}
        self._variants: dict[tuple[str, str], list[tuple[str, Mask]]] = {}
        self._clauses: dict[bool, list[tuple[str, Mask]]] = {}
        self._passing: dict[object, Mask] = {}
        self._readings: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}  # By text: all names, and the nodes'.
        self._ranks_sent: dict[bytes, int] = {}
        kept = {asked: each for asked, each in self._kind_values.items() if self.nodes.has_kinds(asked[4], each[2])}
        self._array_bytes = sum(500 + 9 * len(values) for values, _, _ in kept.values())
        if self._array_bytes > MAX_CACHED_ARRAY_BYTES // 2:
            kept, self._array_bytes = {}, 0
        self._kind_values = kept

    def match(self, question: Match) -> Matched:
        job, explain = {name.lower(): text for name, text in question.job.items()}, question.explain
        self._is_volatile, self._computed = False, {name for name, text in job.items() if not is_literal(text)}
        if self._cached > MAX_CACHED_VALUES:
            self._values, self._cached = {}, 0
        if self._version != self.nodes.version or self._array_bytes > MAX_CACHED_ARRAY_BYTES:
            self.forget_nodes()
        everywhere = self.nodes.present
        scopes = [(text, True, everywhere) for text in split(job.get("requirements", "undefined"))]
        scopes += [(text, False, rows) for text, rows in self._node_clauses(explain)]
        matches, clauses = everywhere.copy(), []
        for text, of_job, rows in scopes:
            passes = self._passes(text, of_job, job, rows)
            matches &= passes
            if explain and not passes.all():
                names = [name for name in attributes(text) if of_job and name.lower() not in job]
                values = {name: self._distinct(name.lower(), ~passes) for name in names}
                clauses.append(Clause(text, of_job, (~passes).tobytes(), values))
        rank = self._ranks([(job["rank"], everywhere)] if "rank" in job else [], True, job, matches)
        node_rank = self._ranks(self._node_expressions("rank", "0"), False, job, matches)
        site_rank = self._ranks([(question.rank, everywhere)] if question.rank else [], True, job, matches)
        drainable = (
            ((self._evaluate(question.drainable, False, job, matches) != 0) & matches).tobytes()
            if question.drainable
            else None
        )
        order = (number_in(job, question.order) or 0) if question.order else 0
        self._is_volatile |= bool(question.order) and self._closure(question.order or "", job)[1]
        return Matched(matches.tobytes(), rank, node_rank, self._is_volatile, clauses, order, site_rank, drainable)

    def _ranks(self, expressions: list[tuple[str, Mask]], of_job: bool, job: Ad, matches: Mask) -> Ranks | None:
        """None if every row that matches has 0."""
        ranks = None
        for text, rows in expressions:
            if text not in ("0", "0.0"):
                values = self._evaluate(text, of_job, job, rows & matches)
                ranks = values if len(expressions) == 1 else np.where(rows, values, 0 if ranks is None else ranks)
        if ranks is None or not (matches & (ranks != 0)).any():
            return None
        content = (ranks if np.isfinite(ranks).all() else np.nan_to_num(ranks)).tobytes()
        if (number := self._ranks_sent.get(content)) is not None:
            return Ranks(number, None)
        self._array_bytes += len(content)
        return Ranks(self._ranks_sent.setdefault(content, len(self._ranks_sent)), content)

    def _node_expressions(self, name: str, default: str) -> list[tuple[str, Mask]]:
        if (name, default) not in self._variants:
            column, present = self.nodes.by_name.get(name) or Column(self.nodes.size), self.nodes.present
            codes = np.unique(column.codes[present]).tolist()
            found = [(column.texts[code] or default, present & (column.codes == code)) for code in codes]
            self._variants[name, default] = found
        return self._variants[name, default]

    def _node_clauses(self, as_written: bool) -> list[tuple[str, Mask]]:
        """Each with the rows that have it.

        A clause that only names an attribute, such as START, gives way to that attribute's clauses. Otherwise it
        would seem to read all that any node's version of it reads.
        """
        if as_written not in self._clauses:
            found = []
            for text, rows in self._node_expressions("requirements", "undefined"):
                for clause in split(text):
                    column = None if as_written or not clause.isidentifier() else self.nodes.by_name.get(clause.lower())
                    if column is None or len(column.texts) > MAX_VARIANTS or clause.lower() in RESERVED:
                        found.append((clause, rows))
                        continue
                    for variant, has_it in self._node_expressions(clause.lower(), clause):
                        if (both := rows & has_it).any():
                            found += [(each, both) for each in (split(variant) if parse(variant) else ["error"])]
            self._clauses[as_written] = found
        return self._clauses[as_written]

    def _distinct(self, name: str, rows: NDArray[np.bool_]) -> list[str]:
        column = self.nodes.by_name.get(name) or Column(self.nodes.size)
        return [column.texts[code] or "undefined" for code in np.unique(column.codes[rows])[:5].tolist()]

    def _closure(self, text: str, job: Ad) -> tuple[frozenset[str], bool]:
        """Every name that evaluating `text` may look up, in either ad, and whether the value may change by itself."""
        names, volatile, todo = frozenset[str](), False, [text]
        while todo:
            found = self._closure_in_nodes(todo.pop())
            if found.anything:
                return frozenset((*job, *self.nodes.by_name)), True
            if found.names:
                todo += [job[name] for name in found.names - names if name in job]
                names = names | found.names if names else found.names
            volatile |= found.volatile
        return names, volatile

    def _closure_in_nodes(self, text: str) -> Closure:
        if text not in self._closures:
            names: set[str] = set()
            volatile, anything, todo = False, False, [reads(text)]
            while todo:
                found = todo.pop()
                volatile, anything = volatile or found.volatile, anything or found.anything
                todo += [self.nodes.by_name[name].reads for name in found.names - names if name in self.nodes.by_name]
                names |= found.names
            self._closures[text] = Closure(frozenset(names), volatile, anything)
            self._array_bytes += 500 + len(text)
        return self._closures[text]

    def _question(self, text: str, of_job: bool, job: Ad) -> tuple[Asked, bool]:
        """All that the expression's value on a node depends on, and whether it may change by itself."""
        found = self._closure_in_nodes(text)
        if found.anything or not found.names.isdisjoint(self._computed):
            every, volatile = self._closure(text, job)
            names, node_names = self._reading(every)
        else:
            volatile = found.volatile
            names, node_names = self._readings.get(text) or self._readings.setdefault(text, self._reading(found.names))
        self._is_volatile |= volatile
        return (text, of_job, names, tuple(map(job.get, names)), node_names), volatile

    def _reading(self, names: frozenset[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        ordered = tuple(sorted(names))
        return ordered, tuple([name for name in ordered if name in self.nodes.by_name])

    def _passes(self, text: str, of_job: bool, job: Ad, rows: Mask) -> Mask:
        """False on those of `rows` that the clause rules out. `rows` must last until the nodes change."""
        asked, volatile = self._question(text, of_job, job)
        if (passes := self._passing.get((asked, id(rows)))) is None:
            passes = ~rows | (self._values_of(asked, volatile, rows) != 0)
            if not volatile:
                self._passing[asked, id(rows)] = passes
                self._array_bytes += 500 + passes.nbytes
        return passes

    def _evaluate(self, text: str, of_job: bool, job: Ad, rows: Mask) -> Values:
        """The value on each of `rows`, as a number: 0 if it is none. Other rows get any value."""
        return self._values_of(*self._question(text, of_job, job), rows)

    def _values_of(self, asked: Asked, volatile: bool, rows: Mask) -> Values:
        text, of_job, job_names, job_texts, node_names = asked
        examples, kind = self.nodes.kinds(node_names)
        if (found := self._kind_values.get(asked)) is None or found[2] is not kind:
            found = (np.zeros(len(examples)), np.ones(len(examples), np.bool_), kind)
            if not volatile:
                self._kind_values[asked] = found
                self._array_bytes += 500 + 9 * len(examples)
        values, unknown, _ = found
        if unknown.any():
            known, job_ad = {} if volatile else self._values.setdefault(asked, {}), None
            wanted = np.zeros(len(examples), np.bool_)
            wanted[kind[rows] if len(examples) > 1 else [0] * bool(rows.any())] = True
            for each in np.flatnonzero(wanted & unknown).tolist():
                node_texts = self.nodes.texts(node_names, examples[each])
                if node_texts not in known:
                    job_ad = _classad(job_names, job_texts) if job_ad is None else job_ad
                    node_ad = _classad(node_names, node_texts)
                    known[node_texts] = _number(text, *((job_ad, node_ad) if of_job else (node_ad, job_ad))) or 0.0
                    self._cached += 1
                values[each], unknown[each] = known[node_texts], False
        return np.full(len(kind), values[0]) if len(values) == 1 else values[kind]
