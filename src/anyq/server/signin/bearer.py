"""A caller who has shown a token."""

from anyq.server.signin.person import Person


class Bearer(Person, frozen=True, kw_only=True):
    """The tokens that they make end when theirs does."""

    expires_at: float
    token_id: str | None = None  # If it is one of ours.
    asserted: tuple[str, ...] = ()  # An issuer's part of `memberships`. Unix groups may change, and are not passed on.
