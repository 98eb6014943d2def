"""Which variables are secrets, which a job names, and how an old store gives them up."""

import json
import os

import pytest
from alembic import command, config
from sqlalchemy import Engine, event

from anyq import secret_variables
from anyq.errors import InputError
from anyq.formats import command_job, read_job
from anyq.store import schema, vacuum
from anyq.store.backend import backend_at
from anyq.store.database import Store
from anyq.store.secret_sets import SecretSets

VALUE = "q7Lm2Zx9Vb4Nc8Rt5Wy1"
ENVIRON = {"PATH": "/bin", "A_TOKEN": VALUE, "B_TOKEN": VALUE[::-1], "COLOUR": "red"}


@pytest.mark.parametrize(
    "variable",
    [
        *(f"{name}={VALUE}" for name in ("BEARER_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "SLURM_JWT")),
        *(f"{name}={VALUE}" for name in ("OPENAI_API_KEY", "GITHUB_PAT", "AZURE_STORAGE_KEY", "BW_SESSION")),
        *(f"{name}=hunter2" for name in ("PGPASSWORD", "MYSQL_PWD", "DB_PASS", "SSHPASS", "npm_config__authToken")),
        f"AWS_SECRET_ACCESS_KEY=/{VALUE}",
        f"SLACK_WEBHOOK_URL=https://hooks.example.org/{VALUE}",
        "DATABASE_URL=postgresql://ana:hunter2@db/results",
        "https_proxy=http://ana:hunter2@proxy:3128",
        "BROKER=redis://:hunter2@cache",
        "CONNECTION=host=db user=ana password=hunter2",
        'SETTINGS={"client_secret": "hunter2"}',
        "DATA=https://example.org/blob?sv=1&sig=abc",
        "IDENTITY=-----BEGIN OPENSSH PRIVATE KEY-----\nabc",
        f"HEADER=Authorization: Bearer {VALUE}",
        f"ME=eyJ{VALUE}.eyJ{VALUE}.{VALUE}",
        f"REMOTE=https://ghp_{VALUE}@example.org/repo",
    ],
)
def test_secrets(variable):
    assert secret_variables.is_secret(*variable.split("=", 1))


@pytest.mark.parametrize(
    "variable",
    [
        *("PWD=/home/ana", "OLDPWD=/home/ana/x", "SSH_AUTH_SOCK=/tmp/ssh-abc/agent.1", "XAUTHORITY=/tmp/xauth_abcdefg"),
        *("BEARER_TOKEN_FILE=/run/user/5/bt_u5", "GOOGLE_APPLICATION_CREDENTIALS=/data/ana/key.json"),
        *("TOKENIZERS_PARALLELISM=false", "MAX_TOKENS=40960", "HF_HUB_DISABLE_IMPLICIT_TOKEN=1", "A_TOKEN="),
        *("SORT_KEY=name", "PASS=2", "BYPASS=everything", "KEYBOARD=international", "GIT_AUTHOR_NAME=Ana Author"),
        *("OS_AUTH_URL=https://cloud:5000/v3", "MIRROR=ssh://git@example.org:22/repo", "XDG_SESSION_TYPE=wayland"),
        "BASH_FUNC_login%%=() { token=abc; }",
        "ARGUMENTS=--token=$A_TOKEN",
    ],
)
def test_plain_variables(variable):
    assert not secret_variables.is_secret(*variable.split("=", 1))


def read(folder, text, overrides=None):
    (folder / "job").write_text(text)
    spec = read_job("job", [], overrides or {}, str(folder), ENVIRON)[0]
    return spec, secret_variables.take_out(spec)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "kept_back"),
    [
        ("#!/bin/sh\n#SBATCH -n 1\n", ["A_TOKEN", "B_TOKEN"]),
        ("#!/bin/sh\n#SBATCH --export=ALL,A_TOKEN\n", ["B_TOKEN"]),
        ("#!/bin/sh\n#SBATCH --export=A_TOKEN\n", []),
        ("#!/bin/sh\n#PBS -V\n#PBS -v A_TOKEN\n", ["B_TOKEN"]),
        ("#!/bin/sh\n#$ -V -v A_TOKEN\n", ["B_TOKEN"]),
        ('#!/bin/sh\n#BSUB -env "all, A_TOKEN"\n', ["B_TOKEN"]),
        ("executable = /bin/true\ngetenv = true\nqueue\n", ["A_TOKEN", "B_TOKEN"]),
        ("executable = /bin/true\ngetenv = *, A_*\nqueue\n", ["B_TOKEN"]),
        ('executable = /bin/true\nenvironment = "A_TOKEN=$ENV(A_TOKEN)"\nqueue 2\n', []),
        ("JOB a {\nexecutable = /bin/true\ngetenv = true\n}\nENV GET A_TOKEN\n", ["B_TOKEN"]),
        ("JOB a {\nexecutable = /bin/true\ngetenv = A_TOKEN\n}\nSCRIPT PRE a /bin/true\n", ["B_TOKEN"]),
    ],
)
def test_each_format_names_variables_in_its_own_way(folder, text, kept_back):
    spec, secrets = read(folder, text)
    assert (secrets["A_TOKEN"], secret_variables.kept_back(spec)) == (VALUE, kept_back)
    assert VALUE not in json.dumps(spec)


def test_a_secret_that_one_node_states_goes_to_no_script(folder):
    node = 'JOB a {\nexecutable = /bin/true\nenvironment = "C_TOKEN=$ENV(A_TOKEN) N=1"\n}\nSCRIPT PRE a /bin/true\n'
    spec, secrets = read(folder, node)
    assert secrets["C_TOKEN"] == VALUE
    assert ["C_TOKEN" in part["inherits"] for part in spec["parts"]] == [True, False]
    assert spec["parts"][0]["command"]["env"] == {"N": "1"}


def test_a_stated_secret_replaces_the_inherited_one_unless_a_task_still_gets_that(folder):
    text = 'executable = /bin/true\ngetenv = true\nenvironment = "A_TOKEN=stated-secret"\n'
    spec, secrets = read(folder, f"{text}queue\n")
    assert secrets["A_TOKEN"] == "stated-secret"
    assert "stated-secret" not in json.dumps(spec)

    spec, secrets = read(folder, f"JOB a {{\n{text}}}\nSCRIPT PRE a /bin/true\n")
    assert secrets["A_TOKEN"] == VALUE
    assert spec["parts"][0]["command"]["env"] == {"A_TOKEN": "stated-secret"}


def test_the_option_gives_a_variable_to_any_format(folder):
    text = 'executable = /bin/true\nenvironment = "N=1"\nqueue\n'
    spec, secrets = read(folder, text, {"variables": ["A_TOKEN", "N=2"]})
    assert (secrets, secret_variables.kept_back(spec)) == ({"A_TOKEN": VALUE}, [])
    assert (spec["environment"], spec["parts"][0]["command"]["env"]) == ({"N": "2"}, {})
    with pytest.raises(InputError, match="the variable ABSENT is not set here"):
        command_job(["true"], {"variables": ["ABSENT"]}, str(folder), ENVIRON)


def test_equal_sets_are_kept_once_for_each_owner_and_a_torn_file_is_dropped(tmp_path):
    sets, values = SecretSets(str(tmp_path / "secrets")), {"A_TOKEN": "not UTF-8: \udcff"}
    first, second, other = (sets.add(owner, dict(values)) for owner in ("ana", "ana", "bo"))
    assert first == second != other
    (tmp_path / "secrets/torn").write_text('["ana", {"A_TO')
    sets = SecretSets(str(tmp_path / "secrets"))
    assert (sets.find("ana", values), sets.values(other, ["A_TOKEN"])) == (first, values)
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("secrets/*")} == {
        first: 0o600,
        other: 0o600,
    }


def write_released_store(place):
    """Job 1 waits, job 2 has failed, job 3 has no secret, and the environments of two pruned jobs are left over."""
    spec = {"format": "command", "name": "a", "environment": {}, "parts": [{"count": 1, "command": {"argv": ["a"]}}]}
    stating = {**spec, "parts": [{"count": 1, "command": {"argv": ["a"], "env": {"C_TOKEN": "leak-stated"}}}]}
    blobs = {"s": {"owner": "ana"}, "plain": {"PATH": "/bin"}}
    for name in ("waiting", "failed", "unused", "deleted"):
        blobs[name] = {"PATH": "/bin", "A_TOKEN": f"leak-{name}", "FILLER": name * 5000, "DB": "pg://a:leak-url@db"}
    jobs = [("queued", "waiting", stating), ("failed", "failed", spec), ("queued", "plain", spec)]
    with backend_at(place).engine.connect() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", os.path.join(os.path.dirname(schema.__file__), "migrations"))
        command.upgrade(settings, "0007")
        connection.execute(schema.server.insert().values(instance="abc", epoch=1, counters='{"job":3}'))
        for digest, content in blobs.items():
            connection.execute(schema.blobs.insert().values(digest=digest, body=json.dumps(content)))
        for number, (state, environment, body) in enumerate(jobs, 1):
            record = {
                "id": number,
                "name": "a",
                "serial": number,
                "parts": [[1, "s"]],
                "submitted_at": 1,
                "owner": "ana",
            }
            record |= {"queued": {"s": [0, 1]}} if state == "queued" else {"failed": 1}
            row = {"id": number, "serial": number, "state": state, "record": json.dumps(record), "owner": "ana"}
            connection.execute(schema.jobs.insert().values(row))
            connection.execute(schema.specs.insert().values(job=number, environment=environment, body=json.dumps(body)))
        connection.execute(schema.blobs.delete().where(schema.blobs.c.digest == "deleted"))
        connection.commit()


def stored_text(store):
    with store.backend.engine.connect() as connection:
        return str([connection.execute(table.select()).all() for table in schema.metadata.sorted_tables])


def test_a_released_store_gives_up_its_secrets_and_unfinished_jobs_keep_theirs(place, tmp_path):
    write_released_store(place)
    store = Store(place, str(tmp_path / "secrets"))
    sets, names = SecretSets(str(tmp_path / "secrets")), ["A_TOKEN", "C_TOKEN", "DB"]
    waiting, failed, plain = map(store.job, (1, 2, 3))
    assert sets.ids() == [waiting.secrets]
    assert list(sets.values(waiting.secrets, names).values()) == ["leak-waiting", "leak-stated", "pg://a:leak-url@db"]
    assert store.spec(1)["secret_variables"] == store.spec(1)["named_variables"] == names
    assert store.spec(1)["environment"] == {"PATH": "/bin", "FILLER": "waiting" * 5000}
    assert (bool(failed.secrets), store.spec(2)["secret_variables"]) == (True, ["A_TOKEN", "DB"])
    assert (plain.secrets, store.spec(3)["environment"], store.demand("s").owner) == ("", {"PATH": "/bin"}, "ana")
    assert "leak-" not in stored_text(store)
    assert 50_000 < store.stored_bytes("ana") < 100_000
    assert store.stored_bytes("bo") == 0


def test_no_secret_stays_in_free_pages_even_after_a_crash(tmp_path, monkeypatch):
    def leaking_files():
        return [path.name for path in tmp_path.glob("db*") if b"leak-" in path.read_bytes()]

    def keep_deleted_content(connection, _):  # Some builds of SQLite overwrite it by default.
        connection.execute("PRAGMA secure_delete = OFF")

    event.listen(Engine, "connect", keep_deleted_content)
    try:
        write_released_store(str(tmp_path / "db"))
        with monkeypatch.context() as patch:
            patch.setattr(vacuum, "run_if_due", lambda connection: None)
            Store(str(tmp_path / "db"), str(tmp_path / "secrets")).close()
        assert leaking_files()
        store = Store(str(tmp_path / "db"), str(tmp_path / "secrets"))
        assert (leaking_files(), len(store.unfinished_jobs())) == ([], 2)
    finally:
        event.remove(Engine, "connect", keep_deleted_content)
