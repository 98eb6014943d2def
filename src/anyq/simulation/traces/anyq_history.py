"""What `anyq history` prints: a heading, then one PastJob on each line, as JSON."""

import msgspec

from anyq.simulation.traces.json_stream import JsonStream
from anyq.simulation.traces.source import BadTrace, Source
from anyq.simulation.traces.tally import Tally
from anyq.simulation.traces.values import (
    MAX_COUNT,
    MAX_DATE_S,
    MAX_DURATION_S,
    MAX_MEMORY_MIB,
    MAX_PRIORITY,
    Remembered,
    name,
    number,
    time_limit,
)
from anyq.simulation.workload import PastJob

VERSION = 1


def read_anyq_history(source: Source, tally: Tally) -> None:
    stream, names = JsonStream(source), Remembered(name)
    while stream.next_character():
        record = stream.value()
        if isinstance(record, dict) and "anyq_history" in record:  # Exports may have been joined.
            if record["anyq_history"] != VERSION:
                raise BadTrace(f"this anyq reads version {VERSION} of its history, not {record['anyq_history']!r:.20}")
            continue
        try:
            job = msgspec.convert(record, PastJob)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise BadTrace(f"this is not a job as `anyq history` prints one: {error}") from None
        number(job.submitted_at, "submitted_at", MAX_DATE_S)
        number(job.run_s, "run_s", MAX_DURATION_S)
        number(job.cpus, "cpus", MAX_COUNT)
        number(job.memory_mib, "memory_mib", MAX_MEMORY_MIB)
        number(job.gpus, "gpus", MAX_COUNT)
        number(job.priority, "priority", MAX_PRIORITY, least=-MAX_PRIORITY)
        if job.nodes is not None:
            number(job.nodes, "nodes", MAX_COUNT, least=1)
        job.time_s = time_limit(job.time_s or 0, "time_s")
        job.user, job.group, job.queue, job.site = names[job.user], names[job.group], names[job.queue], names[job.site]
        tally.add(job)
