"""The matcher against the ClassAd library's own verdicts."""

import random
from pathlib import Path

import classad2
import numpy as np
import pytest

from anyq.matching import evaluator
from anyq.matching.clauses import split
from anyq.matching.columns import NodeGroup
from anyq.matching.evaluator import Evaluator
from anyq.matching.messages import Match

SHARED_ADS = Path(__file__).parents[3] / "shared" / "ads"
NAMES = ["A", "b", "Cc", "D", "Memory"]
VALUES = ["0", "1", "2", "-7", "2.5", "true", "false", '"x"', '"X"', '"a && b"', "undefined", "error", "{1, 2}"]
OPERATORS = ["&&", "&&", "&&", "||", "==", "!=", "=?=", "=!=", "<", ">=", "+", "/", "is"]


def expression(chance, depth, names):
    def part():
        return expression(chance, depth - 1, names)

    if depth == 0 or chance.random() < 0.15:
        if not names or chance.random() < 0.35:
            return chance.choice(VALUES[:8] if chance.random() < 0.8 else VALUES)
        name = chance.choice([str, str.upper])(chance.choice(names))
        forms = ["{}"] * 4 + ["MY.{}", "TARGET.{}", "TARGET.{}", "other.{}", "'{}'", 'eval("{}")', 'TARGET["{}"]']
        return chance.choice(forms).format(name)
    forms = [lambda: f"{part()} {chance.choice(OPERATORS)} {part()}"] * 6 + [
        lambda: f"({part()})",
        lambda: f"!({part()})",
        lambda: f"{part()} ?: ({part()})",
        lambda: f"({part()}) && ({part()})",
        lambda: f"{part()} ? {part()} : {part()}",
        lambda: f"ifThenElse({part()}, {part()}, {part()})",
        lambda: f"isUndefined({part()}) /* && ( */",
        lambda: f"[q = {part()}; r = q && true].r",
    ]
    return chance.choice(forms)()


def ad(chance):
    """An attribute reads only later ones, in either ad, so there are no cycles."""
    made = {name: expression(chance, chance.choice([0, 0, 1]), NAMES[n + 1 :]) for n, name in enumerate(NAMES)}
    requirements = "true" if chance.random() < 0.3 else expression(chance, chance.randint(1, 3), NAMES)
    if chance.random() < 0.2:  # As START is.
        requirements = f"({chance.choice(NAMES)}) && ({requirements})"
    kept = {name: text for name, text in made.items() if chance.random() < 0.8}
    return kept | {"Requirements": requirements, "Rank": expression(chance, 1, NAMES)}


def library_ad(texts):
    return classad2.ClassAd("[" + "".join(f"{name} = {text};" for name, text in texts.items()) + "]")


def library_rank(mine, target):
    value = mine.lookup("Rank").eval(mine, target)
    return float(value) if isinstance(value, int | float) and not isinstance(value, classad2.Value) else 0.0


def ask(matcher, question):
    answer = matcher.match(question)
    matcher.sent |= {each.number: each.values for each in (answer.rank, answer.node_rank) if each and each.values}
    return answer


def agree(matcher, job, nodes):
    answer, job_ad = ask(matcher, Match(job, explain=True)), library_ad(job)
    ours = np.frombuffer(answer.matches, np.bool_).tolist()
    node_ads = [library_ad(node) for node in nodes]
    assert ours == [job_ad.symmetricMatch(node) is True for node in node_ads], job
    assert ask(matcher, Match(job)).matches == answer.matches, job
    ruled_out = np.any(
        [np.zeros(len(nodes))] + [np.frombuffer(each.fails, np.bool_) for each in answer.clauses], axis=0
    )
    assert (~ruled_out).tolist() == ours
    ranks = [
        np.frombuffer(matcher.sent[each.number]) if each else [0] * len(nodes)
        for each in (answer.rank, answer.node_rank)
    ]
    for row in np.flatnonzero(ours):
        assert (ranks[0][row], ranks[1][row]) == (
            library_rank(job_ad, node_ads[row]),
            library_rank(node_ads[row], job_ad),
        )
    return sum(ours)


def matcher_for(template, differences):
    matcher = Evaluator()
    matcher.sent = {}
    matcher.nodes.update(
        len(differences), [], [NodeGroup(template, list(range(len(differences))), own=dict(enumerate(differences)))]
    )
    return matcher


@pytest.mark.parametrize("seed", range(12))
def test_generated_ads(seed):
    chance = random.Random(seed)
    nodes = [ad(chance) for _ in range(25)]
    matcher, matches = matcher_for({}, nodes), 0
    for turn in range(40):
        job = ad(chance)
        for variant in (job, job | {"Memory": "64"}, job | {"Memory": "1"}):
            matches += agree(matcher, variant, nodes)
        name, row = chance.choice(sorted(nodes[0])), chance.randrange(25)  # As when an agent reports a change.
        nodes[row] = nodes[row] | {name: str(turn % 3)}
        matcher.nodes.update(25, [], [NodeGroup({}, [row], {name: [str(turn % 3)]})])
        agree(matcher, job, nodes)
        nodes[turn % 25] = ad(chance)
        matcher.nodes.update(25, [turn % 25], [NodeGroup(nodes[turn % 25], [turn % 25])])
    assert 50 < matches < 2500


@pytest.mark.skipif(not SHARED_ADS.is_dir(), reason="needs HTCondor's sample ads in ../shared/ads")
def test_real_ads():
    job, machine = (
        dict(line.split(" = ", 1) for line in (SHARED_ADS / name).read_text().splitlines())
        for name in ("job.ad", "machine.ad")
    )
    differences = [{}, {"Cpus": "8"}, {"Arch": '"ppc64le"'}, {"Memory": "0"}, {"Start": 'TARGET.Owner == "bob"'}]
    matcher, nodes = matcher_for(machine, differences), [machine | each for each in differences]
    changes = [{}, {"RequestCpus": "5"}, {"Owner": '"bob"'}, {"MemoryUsage": "65536"}, {"DiskUsage": "1e9"}]
    assert [agree(matcher, job | change, nodes) for change in changes] == [2, 1, 3, 0, 0]


def test_a_clause_is_evaluated_once_for_each_value_that_it_reads(monkeypatch):
    calls, real = [], evaluator._number
    monkeypatch.setattr(evaluator, "_number", lambda text, *ads: calls.append(text) or real(text, *ads))
    nodes = [{"Name": f'"n{n}"', "Memory": str(n % 3), "Site": str(n % 2)} for n in range(600)]
    matcher = matcher_for({"Requirements": "true"}, nodes)
    for sample in range(20):
        matcher.match(Match({"Requirements": "Memory >= Need && Site == 1", "Need": "1", "Sample": str(sample)}))
    assert (calls.count("Memory >= Need"), calls.count("Site == 1")) == (3, 2)


def test_a_verdict_that_reads_the_clock_is_not_kept():
    matcher = matcher_for({"Requirements": "true", "Now": "time()"}, [{}])
    assert matcher.match(Match({"Requirements": "Now > 0"})).is_volatile
    assert not matcher.match(Match({"Requirements": "1 > 0"})).is_volatile


@pytest.mark.parametrize(
    ("text", "clauses"),
    [
        ('(a && (b && c)) && f(x && y) && "&&" == z', ("a", "b", "c", "f(x && y)", '"&&" == z')),
        ("a && b || c", ("a && b || c",)),
        ("a && b ? c : d", ("a && b ? c : d",)),
        ("(a || b) && c =?= d", ("a || b", "c =?= d")),
    ],
)
def test_splitting(text, clauses):
    assert split(text) == clauses


@pytest.mark.parametrize("text", ["1; b = 2", "1) || (2", "", "2G", "a b", '"open'])
def test_what_is_not_one_expression(text):
    assert evaluator.parse(text) is None
