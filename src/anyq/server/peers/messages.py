"""What one server asks of another through its door: one JSON line each way, on a connection of its own."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from anyq.config.peers import Depth
from anyq.core.native import NativeJob
from anyq.nodes import Amounts, NodeClass
from anyq.spec import Request

PROTOCOL = 1
NODE_VARIABLE = "ANYQ_PEER_NODE"
NO_QUEUE = ""
MAX_NODES = 10**6
MAX_LINKS = 8

Free = dict[str, list[tuple[int, Amounts]]]  # By node, or else by stock: how many that are up have how much.

# Both become parts of a path and of a key.
User = Annotated[str, Meta(pattern=r"^\w[\w.@$-]{0,99}\Z")]
Tag = Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]{1,200}\Z")]


class Invitation(Struct):
    who: str
    secret: str
    pin: str
    addresses: Annotated[list[tuple[str, int]], Meta(min_length=1)]


class View(Struct, frozen=True):
    """Which of the peer's nodes are meant, and in how much detail."""

    depth: Depth
    queue: str | None = None
    system: str | None = None
    is_leased: bool = False


class Trace(Struct, tag=True):
    """The answer lists the instances of this server, and of those through which such jobs go on."""

    view: View


class Describe(Struct, tag=True):
    view: View


class Survey(Struct, tag=True):
    view: View


class Submit(Struct, tag=True, kw_only=True):
    view: View
    user: User
    tag: Tag
    name: str
    argv: list[str]
    folder: str
    log: str
    request: Request
    requirements: str | None
    rank: str | None
    attributes: dict[str, str]
    queues: list[str]
    account: str | None
    native: dict[str, list[str]]
    nice: bool
    preemptible: bool


class History(Struct, tag=True):
    ids: list[int]


class Cancel(Struct, tag=True):
    user: User
    ids: list[int]


class OpenDepot(Struct, tag=True):
    """After the answer, the connection is that user's depot, on the last of those servers."""

    view: View
    user: User


Wish = Trace | Describe | Survey | Submit | History | Cancel | OpenDepot


class Letter(Struct):
    protocol: int
    senders: list[str]  # The instances through which it has come, the caller's last.
    servers: list[str]  # What the caller's last trace has found, if it has made one.
    tag_prefix: Tag
    wish: Wish


class Answer(Struct, omit_defaults=True):
    value: Raw = Raw(b"null")
    problem: Literal["refused", "full", "failed"] | None = None
    words: str = ""
    refused: str | None = None  # By the door itself.


class Stock(Struct):
    """Nodes that are alike. Short of full depth, `kind` names none of them, and has no ad."""

    kind: NodeClass
    count: Annotated[int, Meta(ge=1, le=MAX_NODES)]
    queues: dict[str, int | None]  # Those that lead to them, with the longest time that each allows.


class Offer(Struct):
    stocks: list[Stock] = []
    passed_variables: list[str] = []
    max_jobs: int | None = None
    onward_queues: list[str] = []  # Each needs a view of its own.
    digest: str = ""


class Totals(Struct):
    cpus: int
    free_cpus: int
    busy_cpus: int
    queued_tasks: int


class Report(Struct):
    digest: str  # Of the offer as it is now, and of the terms on which the caller is admitted.
    totals: Totals
    free: Free
    jobs: list[NativeJob]
