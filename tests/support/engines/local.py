"""A real model in one engine, in the test's own process."""

from collections import defaultdict

from pd.worker.matcher import Matcher
from router.text.grammars.vocabulary import load_vocabulary
from stage.api import Request, SamplingParams
from stage.collectives import SINGLE_RANK
from stage.devices import open_device
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage
from tests.support.models.checkpoints import VOCAB


class NoPeers:
    def poll(self):
        return []


def load(folder, device=None, collectives=SINGLE_RANK, peer_degrees=(), **settings):
    settings = StageSettings(**{"device": "cpu", "dtype": "float32", "kv_tokens": 2048} | settings)
    device = device or open_device(settings, memory=2**34)
    return Stage(Checkpoint(folder), settings, device, collectives, peer_degrees)


def add(engine, request, folder=None):
    """Add a request, and compile its grammar, if it has one, for the tokenizer in `folder`."""
    engine.add(request, request.grammar and Matcher(load_vocabulary(folder), request, VOCAB))


def run(engine, requests, folder=None):
    """Each request's outputs."""
    outputs = defaultdict(list)
    for request in requests:
        add(engine, request, folder)
    while engine.requests:
        for output in engine.step():
            outputs[output.request_id].append(output)
    return [outputs[request.id] for request in requests]


def settle(engine):
    """Wait until all that is being copied to a tier has arrived."""
    while engine.scheduler.sources.stores:
        assert not engine.step()


def generate(engine, prompts, **params):
    """Each prompt's tokens, all run at once. Greedy unless told otherwise."""
    params = SamplingParams(**{"temperature": 0} | params)
    requests = [Request(str(i), tuple(prompt), params) for i, prompt in enumerate(prompts)]
    return [[output.token for output in outputs] for outputs in run(engine, requests)]
