"""A process that builds grammars. It answers each `GrammarSpec` with a `BuiltGrammar`.

llguidance cannot be interrupted, so a timer ends this process when a grammar takes too long.
"""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
from llguidance import LLTokenizer

from pd.grammars.builder_pool import CODEC, BuilderSpec, BuiltGrammar
from pd.host.child import receive_spec
from router.text.grammars.builder import build_grammar
from router.text.grammars.rules import GrammarError
from router.text.grammars.spec import GrammarSpec
from router.text.grammars.vocabulary import load_vocabulary
from transport.pipe import Pipe

_STACK_BYTES = 2**22


def main() -> None:
    spec = receive_spec(BuilderSpec)
    vocabulary = load_vocabulary(Path(spec.folder))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    thread, pipe = ThreadPoolExecutor(1), Pipe(os.dup(0), CODEC)
    with suppress(EOFError, ConnectionError):  # the router has ended
        while isinstance(request := next(pipe.receive(wait_s=None)), bytes):
            signal.setitimer(signal.ITIMER_PROF, spec.timeout_s)
            answer = thread.submit(_answer, request, vocabulary).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(answer)


def _answer(request: bytes, vocabulary: LLTokenizer | None) -> BuiltGrammar:
    spec = msgspec.json.decode(request, type=GrammarSpec)
    try:
        if vocabulary is None:
            raise GrammarError(spec.place, "grammars cannot be used with this model's tokenizer")
        return BuiltGrammar(build_grammar(spec, vocabulary))
    except GrammarError as error:
        return BuiltGrammar(str(error), is_refused=True)
    except RecursionError:
        return BuiltGrammar(f"{spec.place}: its references are nested too deeply", is_refused=True)


if __name__ == "__main__":
    main()
