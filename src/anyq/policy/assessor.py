"""Puts the core's questions to the ClassAds, and to a plug-in where that has a say on nodes."""

import zlib
from weakref import WeakValueDictionary

import numpy as np

from anyq.config import Config
from anyq.core.capacity import EVERY_ROW, Node, Scores
from anyq.core.model import host_name
from anyq.core.state import Shape, State, Verdict
from anyq.matching import ads
from anyq.matching.columns import NodeGroup
from anyq.matching.matcher import ExpressionTooCostly, Matcher
from anyq.matching.messages import Clause, Compare, Match
from anyq.nodes import Ad, NodeClass

VOLATILE_VERDICT_S = 5.0
MAX_PAIRS = 5000  # In one question.


class Assessor:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.matcher = Matcher(self._group_nodes)
        self._ranks: WeakValueDictionary[int, Scores] = WeakValueDictionary()

    def class_ad(self, name: str, kind: NodeClass) -> Ad:
        if (pool := self.config.pools.get(name)) is None:
            return kind.ad  # That of a pilot's agent is whole already.
        return ads.class_ad(kind, name, pool.kind, pool.site_ad(), pool.requirements)

    def _group_nodes(self, nodes: list[Node]) -> list[NodeGroup]:
        """Every agent is a class, so classes that are much alike share a template too."""
        groups: dict[object, tuple[NodeClass, NodeGroup]] = {}
        by_class: dict[int, tuple[NodeGroup, Ad]] = {}
        site_ads = {name: pool.site_ad() for name, pool in self.config.pools.items()}
        for node in nodes:
            kind, pool, site = node.kind, self.config.pools.get(node.pool), site_ads.get(node.pool, {})
            if id(kind) not in by_class:
                key = (node.pool, ads.likeness(kind, site)) if pool else id(kind)
                if key not in groups:
                    groups[key] = (kind, NodeGroup(self.class_ad(node.pool, kind), {}))
                first, group = groups[key]
                by_class[id(kind)] = (group, {} if first is kind else ads.class_differences(kind, first, site))
            group, differences = by_class[id(kind)]
            own = ads.node_differences(kind, node.name, site, pool.requirements) if pool else {}
            group.rows[node.row] = ads.overlay(differences, own) if own and differences else own or differences
        return [group for _, group in groups.values()]

    def _shared(self, content: bytes | None) -> Scores | None:
        """Many shapes rank the nodes alike, and have one array."""
        if not content:
            return None
        key = zlib.crc32(content)
        if (found := self._ranks.get(key)) is None or found.base != content:
            found = self._ranks[key] = np.frombuffer(content)
        return found

    async def verdict(
        self, state: State, shape: Shape, now: float, explain: bool = False
    ) -> tuple[Verdict, list[Clause]]:
        """With `explain`, also the clauses that rule nodes out."""
        policy, rules = self.config.policy, state.books.terms.rules
        question = Match(ads.job_ad(shape.demand), explain, policy.order, policy.rank, self.config.drain.requirements)
        answer, version = await self.matcher.match(state.nodes, question)
        matches = np.frombuffer(answer.matches, np.bool_).copy()
        rank, node_rank, site_rank = map(self._shared, (answer.rank, answer.node_rank, answer.site_rank))
        drainable = None if answer.drainable is None else np.frombuffer(answer.drainable, np.bool_)
        if rules.overrides("rank") or rules.overrides("may_drain"):
            nodes = [
                each and (shape.demand, host_name(each.name), each.kind) for each in state.nodes.nodes[: len(matches)]
            ]
            site_rank = np.array([rules.rank(*each) if each else 0.0 for each in nodes]) + (
                0 if site_rank is None else site_rank
            )
            drainable = np.array([bool(each and rules.may_drain(*each)) for each in nodes], np.bool_) & (
                drainable is None or drainable
            )
        verdict = Verdict(
            table=state.nodes,
            version=version,
            matches=matches,
            rank=rank,
            node_rank=node_rank,
            site_rank=site_rank,
            drainable=drainable,
            order=answer.order,
            expires_at=now + VOLATILE_VERDICT_S if answer.is_volatile else None,
            refusals={},
        )
        return verdict, answer.clauses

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
