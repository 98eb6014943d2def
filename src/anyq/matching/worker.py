"""The helper process. An expression may hang or crash the ClassAd library, and then only this process ends."""

import resource
import signal
import sys

from msgspec import msgpack

from anyq.matching import evaluator
from anyq.matching.messages import Compare, Evaluate, Inspect, Question, SetNodes

MEMORY_LIMIT_BYTES = 4 * 2**30
CPU_LIMIT_S = 2.0
CPU_LIMIT_PER_NODE_S = 0.001


def _answer(matcher: evaluator.Evaluator, question: Question) -> object:
    if isinstance(question, SetNodes):
        matcher.nodes.update(question.size, question.cleared, question.groups)
        return None
    if isinstance(question, Inspect):
        return evaluator.inspect(question)
    if isinstance(question, Evaluate):
        return evaluator.evaluate(question)
    return evaluator.compare(question) if isinstance(question, Compare) else matcher.match(question)


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The server has gone, and so may we.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES if hard < 0 else min(hard, MEMORY_LIMIT_BYTES), hard))
    matcher, decoder = evaluator.Evaluator(), msgpack.Decoder(Question)
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while header := source.read(4):
        question = decoder.decode(source.read(int.from_bytes(header)))
        if not isinstance(question, SetNodes):
            # The kernel ends us when the time is up, even while the library holds the GIL.
            signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S + CPU_LIMIT_PER_NODE_S * matcher.nodes.size)
        try:
            body = msgpack.encode(_answer(matcher, question))
        except evaluator.GIVING_UP:
            body = b""
            matcher.forget_nodes()  # Or it might refer to ranks that were never sent.
        signal.setitimer(signal.ITIMER_PROF, 0)
        sink.write(len(body).to_bytes(4) + body)
        sink.flush()


if __name__ == "__main__":
    main()
