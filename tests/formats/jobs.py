"""Reading job files in tests, and looking at the result task by task."""

from anyq.formats import read_job

FIELDS = {"job": 7, "alias": 900, "task_alias": 901, "node": "n1", "pool": "here", "script": "SCRIPT", "logs": "LOGS"}


class Folder:
    """A submit folder."""

    def __init__(self, path):
        self.path = path

    def write(self, name, text, mode=0o644):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode(errors="surrogateescape"))
        path.chmod(mode)
        return path

    def read(self, text, args=(), environ=None, **overrides):
        self.write("job", text)
        job, self.notes = read_job("job", list(args), overrides, str(self.path), environ or {})
        return job

    def sbatch(self, options, body="true", **keywords):
        return self.read(f"#!/bin/bash\n#SBATCH {options}\n{body}\n", **keywords)

    def submit(self, text, **keywords):
        """`text` starts on line 2."""
        self.write("run.sh", "#!/bin/sh\n", 0o755)
        return self.read(f"executable = run.sh\n{text}\n", **keywords)


def tasks(job, **fields):
    """Each task's part and command, merged, with the templates filled in."""
    indices = (n for first, last, step in job.get("indices", [(0, 0, 1)]) for n in range(first, last + 1, step))
    found = []
    for part in job["parts"]:
        repeat = part.get("repeat", 1)
        for n in range(part["count"]):
            command = part["command"] | (part["variants"][n // repeat] if "variants" in part else {})
            values = {**FIELDS, "workdir": "WORK", "task": next(indices), "step": n % repeat, **fields}
            found.append(part | _filled(command, values))
    assert next(indices, None) is None
    return found


def task(job):
    (only,) = tasks(job)
    return only


def arguments(job):
    return [each["argv"][1:] for each in tasks(job)]


def _filled(value, fields):
    if isinstance(value, dict):
        return {key: _filled(inner, fields) for key, inner in value.items()}
    if isinstance(value, list):
        return [_filled(inner, fields) for inner in value]
    return value.format(**fields) if isinstance(value, str) else value
