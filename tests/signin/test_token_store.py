"""The file of tokens."""

import asyncio
import errno
import os
import time

import pytest

from anyq.errors import AnyqError, InputError, SignInError, UnavailableError
from anyq.server.signin.tokens import Grant, Tokens


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys" / "tokens.json"


def grant(user="al", life_s=60, parent=None):
    now = time.time()
    return Grant(
        user=user, name="", scopes=["read"], created_at=now, expires_at=now + life_s, created_by="", parent=parent
    )


def create(tokens, **details):
    return asyncio.run(tokens.create(grant(**details), max_per_user=5))


def test_only_a_hash_is_kept_and_only_the_whole_token_matches_it(path):
    token_id, token = create(Tokens(path))
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert token[-20:] not in path.read_text()
    assert Tokens(path).identify(token).how == f"token {token_id}"
    for wrong in (token[:-1], token + "A", f"anyq_{token_id}", f"anyq_{token_id}_", "anyq_"):
        with pytest.raises(SignInError):
            Tokens(path).identify(wrong)


def test_revoking_a_token_ends_all_that_stem_from_it(path):
    tokens = Tokens(path)
    parent, other = create(tokens), create(tokens)
    child = create(tokens, parent=parent[0])
    grandchild = create(tokens, parent=child[0], user="bo")
    assert asyncio.run(Tokens(path).revoke(parent[0])) == [parent[0], child[0], grandchild[0]]
    tokens = Tokens(path)
    assert list(tokens.grants()) == [other[0]]
    with pytest.raises(SignInError, match="revoked"):
        create(tokens, parent=parent[0])


def test_the_cap_counts_one_users_live_tokens_even_in_a_rush(path):
    async def rush():
        return await asyncio.gather(*(tokens.create(grant(), 5) for _ in range(9)), return_exceptions=True)

    tokens = Tokens(path)
    create(tokens, user="bo")
    with pytest.raises(SignInError, match="has expired"):
        tokens.identify(create(tokens, life_s=-1)[1])
    assert sum(isinstance(each, AnyqError) for each in asyncio.run(rush())) == 4
    assert len(Tokens(path).grants()) == 6


def test_a_full_disk_makes_no_token_and_does_not_delay_a_revocation(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    token_id, token = create(tokens := Tokens(path))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(UnavailableError, match="no token was made"):
            create(tokens)
        with pytest.raises(UnavailableError, match="revoke it again"):
            asyncio.run(tokens.revoke(token_id))
    with pytest.raises(SignInError):
        tokens.identify(token)
    assert list(tokens.grants()) == list(Tokens(path).grants()) == [token_id]
    asyncio.run(tokens.revoke(token_id))
    assert Tokens(path).grants() == {}


def test_a_damaged_file_is_named(path):
    create(Tokens(path))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(InputError, match=r"cannot read .*tokens\.json"):
        Tokens(path)
