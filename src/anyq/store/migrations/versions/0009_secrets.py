"""Secret variables leave the store. Those of unfinished jobs go to files, and the others are forgotten."""

import functools
from collections.abc import Iterator
from typing import Any

from alembic import context, op
from sqlalchemy import Connection, text

from anyq import secret_variables
from anyq.core.model import UNFINISHED_STATES, digest_of
from anyq.store import json_text, vacuum
from anyq.store.secret_sets import SecretSets

revision = "0009"
down_revision = "0008"

_SOME_SPECS = text(
    "SELECT specs.job, specs.environment, specs.body, jobs.state FROM specs LEFT JOIN jobs ON jobs.id = specs.job "
    "WHERE specs.job > :after ORDER BY specs.job LIMIT 200"
)
_ADD_BLOB = text("INSERT INTO blobs (digest, body) VALUES (:digest, :body) ON CONFLICT DO NOTHING")
_SET_SPEC = text("UPDATE specs SET environment = :environment, body = :body WHERE job = :job")


def upgrade() -> None:
    connection = op.get_bind()
    if connection.execute(text("SELECT 1 FROM server")).first() is None:  # A new store.
        return
    folder = context.config.attributes.get("secrets_folder")
    sets = SecretSets(folder) if folder else None

    @functools.lru_cache(maxsize=100)
    def environment_of(digest: str) -> Any:
        query = text("SELECT body FROM blobs WHERE digest = :digest")
        return json_text.decode(connection.execute(query, {"digest": digest}).scalar() or "{}")

    replaced = set()
    for job, old_digest, body, state in _specs(connection):
        spec = json_text.decode(body)
        spec["environment"] = environment_of(old_digest)
        if not (values := secret_variables.take_out(spec)):
            continue
        is_unfinished = state in UNFINISHED_STATES
        if is_unfinished:  # It was submitted when every pool got all its variables, and may count on that.
            spec["named_variables"] = spec["secret_variables"]
        plain = json_text.encode(spec["environment"]).decode()
        connection.execute(_ADD_BLOB, {"digest": digest_of(plain), "body": plain})
        body = json_text.encode({**spec, "environment": {}}).decode()
        connection.execute(_SET_SPEC, {"job": job, "environment": digest_of(plain), "body": body})
        _point_at_set(connection, job, values, sets if is_unfinished else None)
        replaced.add(old_digest)
    _delete_unused_environments(connection, replaced)
    vacuum.ask_for(connection)


def _specs(connection: Connection) -> Iterator[Any]:
    after = 0
    while rows := connection.execute(_SOME_SPECS, {"after": after}).all():
        yield from rows
        after = rows[-1].job


def _point_at_set(connection: Connection, job: int, values: dict[str, str], sets: SecretSets | None) -> None:
    """Without `sets`, at one that does not exist, which tells a retry that the job needs secrets."""
    stored = connection.execute(text("SELECT record FROM jobs WHERE id = :id"), {"id": job}).scalar()
    if stored is not None:
        record = json_text.decode(stored)
        record["secrets"] = sets.add(record.get("owner", ""), values) if sets else "gone"
        changed = {"id": job, "record": json_text.encode(record).decode()}
        connection.execute(text("UPDATE jobs SET record = :record WHERE id = :id"), changed)


def _delete_unused_environments(connection: Connection, replaced: set[str]) -> None:
    """Also those of pruned jobs. The other blobs are demands, which have an owner."""
    unused = text("SELECT digest FROM blobs EXCEPT SELECT environment FROM specs")
    for digest in connection.execute(unused).scalars().all():
        stored = connection.execute(text("SELECT body FROM blobs WHERE digest = :digest"), {"digest": digest})
        content = json_text.decode(stored.scalar_one())
        is_environment = "owner" not in content and all(isinstance(value, str) for value in content.values())
        if digest in replaced or (is_environment and secret_variables.split(content)[1]):
            connection.execute(text("DELETE FROM blobs WHERE digest = :digest"), {"digest": digest})
