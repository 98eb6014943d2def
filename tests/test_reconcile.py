import pytest

from anyq.agent.spool import TURNED_AWAY, Spool
from anyq.core.model import End, Outcome
from anyq.pools.adapter import NativeJob, NativeState
from anyq.server.reconcile import RESULT_GRACE_S, conclude

INTERRUPTED = End(1, Outcome.LOST, exit_code=143, signal=15)
LATE = RESULT_GRACE_S + 1


def native(state, **fields):
    return NativeJob(id="7", tag="t", state=NativeState(state), **fields)


@pytest.mark.parametrize(
    ("result", "job", "waited_s", "expected"),
    [
        (INTERRUPTED, native("timed out"), 0, ("timed out", 143)),
        (INTERRUPTED, native("lost"), 0, ("lost", 143)),
        (INTERRUPTED, native("running"), 0, None),
        (None, native("out of memory"), 0, ("out of memory", None)),
        (None, native("pending"), 0, ("lost", None)),
        (None, native("exited", signal=9), 0, ("exited", 137)),
        (None, native("exited", exit_code=3), 0, None),
        (None, native("exited", exit_code=3), LATE, ("exited", 3)),
        (None, native("exited", exit_code=TURNED_AWAY), LATE, ("lost", None)),
        (None, None, 0, None),
        (None, None, LATE, ("lost", None)),
    ],
)
def test_how_a_forwarded_attempt_ended(result, job, waited_s, expected):
    end = conclude(1, result, job, waited_s)
    assert (end and (end.outcome, end.exit_code)) == expected


def test_the_gate_lets_one_party_through(tmp_path):
    spool = Spool(str(tmp_path))
    spool.create()
    assert spool.claim(1, "first") and not spool.claim(1, "rerun")
    assert spool.withdraw([1, 2]) == spool.withdraw([1, 2]) == [2]
    assert not spool.claim(2, "late")
