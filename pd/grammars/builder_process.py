"""A process that builds grammars. It answers each line of its input with a line of JSON.

llguidance cannot be interrupted, so a timer ends this process when a grammar takes too long.
"""

import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from llguidance import LLTokenizer

from pd.host.lifetime import die_with_parent
from router.text.grammars.builder import build_grammar
from router.text.grammars.rules import GrammarError
from router.text.grammars.spec import GrammarSpec
from router.text.grammars.vocabulary import load_vocabulary

_STACK_BYTES = 2**22


def main(folder: str, timeout_s: str, router: str) -> None:
    die_with_parent(int(router))
    vocabulary = load_vocabulary(Path(folder))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread = ThreadPoolExecutor(1)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, float(timeout_s))
        answer = thread.submit(_answer, line, vocabulary).result()
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()


def _answer(line: bytes, vocabulary: LLTokenizer | None) -> dict[str, str]:
    spec = msgspec.json.decode(line, type=GrammarSpec)
    if vocabulary is None:
        return {"error": f"{spec.place}: grammars cannot be used with this model's tokenizer"}
    try:
        return {"grammar": build_grammar(spec, vocabulary)}
    except GrammarError as error:
        return {"error": str(error)}
    except RecursionError:
        return {"error": f"{spec.place}: its references are nested too deeply"}


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the router has ended
    main(*sys.argv[1:])
