"""Today's tables. A change here needs a migration, and VERSION set to it."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, MetaData, Table, Text, text

VERSION = "0009"

Id = BigInteger().with_variant(Integer, "sqlite")  # Only INTEGER makes a key SQLite's row id.
metadata = MetaData()
_IS_OPEN, _HAS_RESULT = text("outcome IS NULL"), text("result IS NOT NULL")

server = Table(
    "server",
    metadata,
    Column("instance", Text, primary_key=True),  # Tells this store's native jobs from any other's.
    Column("epoch", BigInteger, nullable=False),
    Column("counters", Text, nullable=False),  # core.model.Counters
    Column("commits", BigInteger, nullable=False, server_default="0"),  # Tells if one whose answer was lost took place.
)

# JSON that many jobs share, by digest: demands and environments.
blobs = Table("blobs", metadata, Column("digest", Text, primary_key=True), Column("body", Text, nullable=False))

jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("serial", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("record", Text, nullable=False),  # core.model.Job
    Column("owner", Text, nullable=False, server_default=""),
    Column("group_name", Text, nullable=False, server_default=""),
    Column("words", Text, nullable=False, server_default=""),  # What a search looks at.
    Column("line", Text, nullable=False, server_default=""),  # finding.Line
    Index("jobs_by_owner", "owner", "id"),
    Index("jobs_by_state", "state", "id"),
    Index("jobs_by_serial", "serial"),
)

# Apart from `jobs`, so that progress does not rewrite scripts.
specs = Table(
    "specs",
    metadata,
    Column("job", Id, primary_key=True, autoincrement=False),
    Column("key", Text),
    Column("environment", Text, nullable=False),
    Column("body", Text, nullable=False),  # spec.JobSpec, without its environment
    Index("specs_by_key", "key", unique=True),  # In PostgreSQL a hash, since its trees take no long keys.
)

# The columns are the fields of core.model.Attempt, in order.
attempts = Table(
    "attempts",
    metadata,
    Column("id", Id, primary_key=True, autoincrement=False),
    Column("job", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("shape", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("node", Text),
    Column("assigned_at", Double, nullable=False),
    Column("native_id", Text),
    Column("stop", Text),
    Column("started_at", Double),
    Column("ended_at", Double),
    Column("outcome", Text),
    Column("exit_code", Id),
    Column("signal", Id),
    Column("detail", Text),
    Column("result", Text),
    Column("suspended_at", Double),
    Column("suspended_s", Double, nullable=False, server_default="0"),
    Column("nodes", Text),
    Column("cpu_s", Double),
    Column("peak_mib", Double),
    Column("file_notes", Text),
    Column("logged", Text),
    Index("attempts_by_task", "job", "position"),
    Index("attempts_open", "job", "position", sqlite_where=_IS_OPEN, postgresql_where=_IS_OPEN),
    Index("attempts_by_result", "job", "result", "position", sqlite_where=_HAS_RESULT, postgresql_where=_HAS_RESULT),
)

# What attempts that are over, and groups' own native jobs, have used.
usage = Table(
    "usage",
    metadata,
    Column("hour", BigInteger, primary_key=True),  # Since 1970.
    Column("group_name", Text, primary_key=True),
    Column("user_name", Text, primary_key=True),
    Column("pool", Text, primary_key=True),
    Column("cpu_s", Double, nullable=False),
    Column("memory_mib_s", Double, nullable=False),
    Column("gpu_s", Double, nullable=False),
    Column("moment", Double, nullable=False),  # Divided by `cpu_s`, the mean second of the hour at which it was used.
)

# What is yet to be written to users' event logs and rescue files.
letters = Table(
    "letters",
    metadata,
    Column("id", Id, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("job", BigInteger, nullable=False),
    Column("body", Text, nullable=False),  # A list of server.chronicle.Entry
    Index("letters_by_owner", "owner", "id"),
)
