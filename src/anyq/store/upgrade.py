"""Brings a store of any earlier version up to today's."""

from pathlib import Path

from sqlalchemy import Connection, inspect

from anyq.errors import AnyqError
from anyq.store import schema


def upgrade(connection: Connection, secrets_folder: str | None = None) -> None:
    """All or nothing, inside the caller's transaction. Without a folder for them, old jobs' secrets are dropped."""
    version = None
    if inspect(connection).has_table("alembic_version"):
        version = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar()
    if version == schema.VERSION:
        return
    if version is not None and version > schema.VERSION:
        raise AnyqError(f"a newer anyq wrote this store (version {version}; this one knows {schema.VERSION}); upgrade")

    # Importing Alembic takes a fifth of a second, which an ordinary start can do without.
    from alembic import command, config

    settings = config.Config(attributes={"connection": connection, "secrets_folder": secrets_folder})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    command.upgrade(settings, schema.VERSION)
