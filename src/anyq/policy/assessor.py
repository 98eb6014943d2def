"""Puts the core's questions to the ClassAds, and to a plug-in where that has a say on nodes."""

import numpy as np

from anyq.config import Config
from anyq.core.capacity import EVERY_ROW, Node
from anyq.core.model import host_name
from anyq.core.state import Shape, State, Verdict
from anyq.matching import ads
from anyq.matching.columns import NodeGroup
from anyq.matching.matcher import Answer, ExpressionTooCostly, Matcher
from anyq.matching.messages import Clause, Compare, Match
from anyq.nodes import Ad, NodeClass

VOLATILE_VERDICT_S = 5.0
MAX_PAIRS = 5000  # In one question.


class Assessor:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.matcher = Matcher(self._group_nodes)

    def class_ad(self, name: str, kind: NodeClass) -> Ad:
        if (pool := self.config.pools.get(name)) is None:
            return kind.ad  # That of a pilot's agent is whole already.
        return ads.class_ad(kind, name, pool.kind, pool.site_ad(), pool.requirements)

    def _group_nodes(self, nodes: list[Node]) -> list[NodeGroup]:
        """Every agent is a class, so classes that are much alike share a template too."""
        site_ads = {name: pool.site_ad() for name, pool in self.config.pools.items()}
        alike: dict[object, list[Node]] = {}
        for node in nodes:
            is_alone = node.pool in site_ads and len(node.kind.nodes) == 1
            key = (node.pool, ads.likeness(node.kind, site_ads[node.pool])) if is_alone else id(node.kind)
            alike.setdefault(key, []).append(node)
        groups = []
        for members in alike.values():
            first = members[0]
            group = NodeGroup(self.class_ad(first.pool, first.kind), [each.row for each in members])
            if pool := self.config.pools.get(first.pool):
                site = site_ads[first.pool]
                if len(first.kind.nodes) == 1:
                    group.varying = ads.varying([each.kind for each in members], site)
                group.varying |= ads.node_names(first.kind, [each.name for each in members], site)
                group.own = {
                    each.row: ads.own_ad(each.kind, each.name, site, pool.requirements)
                    for each in members
                    if each.kind.nodes[each.name]
                }
            groups.append(group)
        return groups

    async def verdict(
        self, state: State, shape: Shape, now: float, explain: bool = False
    ) -> tuple[Verdict, list[Clause]]:
        """With `explain`, also the clauses that rule nodes out."""
        return (await self.verdicts(state, [shape], now, explain))[0]

    async def verdicts(
        self, state: State, shapes: list[Shape], now: float, explain: bool = False
    ) -> list[tuple[Verdict, list[Clause]]]:
        """Of the shapes before the first that is too costly. If there are none, it raises ExpressionTooCostly."""
        policy, drainable = self.config.policy, self.config.drain.requirements
        questions = [Match(ads.job_ad(each.demand), explain, policy.order, policy.rank, drainable) for each in shapes]
        answers = await self.matcher.match(state.nodes, questions)
        return [(_verdict(state, *each, now), each[1].matched.clauses) for each in zip(shapes, answers, strict=False)]

    async def rule(self, state: State) -> None:
        """Say which of the shapes that the core has asked about may evict which."""
        books, expression = state.books, self.config.preemption.when or "false"
        pairs = [each for each in list(state.questions)[:MAX_PAIRS] if state.shapes.keys() >= set(each)]
        shapes = {key: state.shapes[key] for pair in pairs for key in pair}
        places, state.questions = {key: n for n, key in enumerate(shapes)}, {}
        job_ads = [ads.job_ad(each.demand) for each in shapes.values()]
        try:
            answers = await self.matcher.compare(
                Compare(expression, job_ads, [(places[a], places[b]) for a, b in pairs])
            )
        except ExpressionTooCostly:
            answers = [False] * len(pairs)
        for (first, second), answer in zip(pairs, answers, strict=True) if state.books is books else ():
            shapes[first].rulings[second] = answer
        state.nodes.stirred = EVERY_ROW


def _verdict(state: State, shape: Shape, found: Answer, now: float) -> Verdict:
    answer, site_rank, rules = found.matched, found.site_rank, state.books.terms.rules
    matches = np.frombuffer(answer.matches, np.bool_).copy()
    drainable = None if answer.drainable is None else np.frombuffer(answer.drainable, np.bool_)
    if rules.overrides("rank") or rules.overrides("may_drain"):
        nodes = [each and (shape.demand, host_name(each.name), each.kind) for each in state.nodes.nodes[: len(matches)]]
        site_rank = np.array([rules.rank(*each) if each else 0.0 for each in nodes]) + (
            0 if site_rank is None else site_rank
        )
        drainable = np.array([bool(each and rules.may_drain(*each)) for each in nodes], np.bool_) & (
            drainable is None or drainable
        )
    return Verdict(
        table=state.nodes,
        version=found.version,
        amendment=found.amendment,
        matches=matches,
        rank=found.rank,
        node_rank=found.node_rank,
        site_rank=site_rank,
        drainable=drainable,
        order=answer.order,
        expires_at=now + VOLATILE_VERDICT_S if answer.is_volatile else None,
        refusals={},
    )
