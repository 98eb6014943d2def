import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyq.hostlist import compress, expand


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("", []),
        ("a,b c", ["a", "b", "c"]),
        ("n[08-10,3],login", ["n08", "n09", "n10", "n3", "login"]),
        ("r[1-2]n[9-10]-ib", ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]),
    ],
)
def test_expand(text, names):
    assert expand(text) == names


@pytest.mark.parametrize("text", ["n[1", "n1]", "n[]", "n[3-1]", "n[a-b]", "n[[1]]", "n[1,]", "n[١]", "n[1-2-3]"])
def test_malformed_lists_are_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        expand(text)


@pytest.mark.parametrize("text", ["n[0-99999999999]", "n" + "[0-9]" * 40, "x" * 200 + "[1-999999]", "x" * 9999])
def test_expansion_is_bounded(text):
    with pytest.raises(ValueError, match="too many"):
        expand(text)


def test_compress_joins_runs_and_keeps_padding():
    assert compress(["n10", "n9", "g02", "g01", "g04", "login", "n9", "x1"]) == "g[01-02,04],login,n[9-10],x1"


@given(st.sets(st.from_regex(r"[ab]-?[0-9]{0,3}x?", fullmatch=True), max_size=40))
def test_compress_then_expand_gives_the_same_names(names):
    assert sorted(expand(compress(names))) == sorted(names)
