"""What the server and the matching helper say to each other."""

from msgspec import Struct

from anyq.matching.columns import NodeGroup
from anyq.nodes import Ad


class SetNodes(Struct, tag=True):
    size: int
    cleared: list[int]
    groups: list[NodeGroup]


class Inspect(Struct, tag=True):
    """Parse every expression of an ad, and evaluate those named in `numbers`."""

    ad: Ad
    numbers: list[str] = []


class Inspected(Struct):
    malformed: list[str]
    too_deep: dict[str, int]
    numbers: dict[str, float | None]


class Evaluate(Struct, tag=True):
    """Evaluate expressions in one ad, with no other."""

    ad: Ad
    expressions: list[str]


class Value(Struct, frozen=True):
    text: str  # As an expression.
    plain: bool | int | float | str | None = None  # If it is one of these.


class Evaluated(Struct):
    values: list[Value]
    is_volatile: bool


class Match(Struct, tag=True):
    job: Ad
    explain: bool = False
    order: str | None = None  # These three are the site's.
    rank: str | None = None
    drainable: str | None = None


class Clause(Struct):
    text: str
    of_job: bool
    fails: bytes  # A boolean for each row.
    values: dict[str, list[str]]  # A few of the values that it found on those rows.


class Ranks(Struct):
    """Many jobs rank the nodes alike, so the values come only with the first use of a number, or when it is reused."""

    number: int
    values: bytes | None  # A double for each row.


class Matched(Struct):
    matches: bytes  # A boolean for each row.
    rank: Ranks | None  # Unless all are 0.
    node_rank: Ranks | None
    is_volatile: bool
    clauses: list[Clause]  # Those that rule a row out, if an explanation was asked for.
    order: float
    site_rank: Ranks | None
    drainable: bytes | None


class Compare(Struct, tag=True):
    """Evaluate an expression for pairs of ads, the first being MY. The answer is a boolean for each."""

    expression: str
    ads: list[Ad]
    pairs: list[tuple[int, int]]


Question = SetNodes | Inspect | Evaluate | Match | Compare
