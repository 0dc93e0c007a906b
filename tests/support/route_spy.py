"""Watches a run's two engines where they send tokens to experts. It reads nothing that carries routes between them.

A token is known by its layer and by all the ids up to it.
"""

import os
import pickle
from collections import defaultdict

from tests.support.command import run_here


def run_watched(words, variables, folder):
    """For a fresh process, whose forked ranks inherit the spies."""

    def note(kind, seen):
        with (folder / f"{kind}-{os.getpid()}").open("ab") as file:
            pickle.dump(seen, file)

    _watch_vllm(note)
    _watch_megatron(note)
    return run_here(words, variables)


def sampled(folder):
    """By token, each set of experts that vLLM used for it."""
    found = defaultdict(set)
    for token, experts in records(folder, "vllm"):
        found[token].add(experts)
    return found


def records(folder, kind):
    """Each is a token and the experts that it went to. The trainer's also have those that its router prefers."""
    found = []
    for path in folder.glob(f"{kind}-*"):
        with path.open("rb") as file:
            while file.peek():
                found += pickle.load(file)
    return found


def _watch_vllm(note):
    from hybrid_grpo.rollout.cpu_plugin.layers import PlainExperts
    from hybrid_grpo.rollout.cpu_plugin.worker import PlainWorker

    apply, execute, layers = PlainExperts.apply, PlainWorker.execute_model, []

    def spied_apply(self, **arguments):
        layers.append(arguments["topk_ids"].tolist())
        return apply(self, **arguments)

    def spied_execute(self, scheduler_output):
        layers.clear()
        output, runner = execute(self, scheduler_output), self.model_runner
        if layers:
            batch, ids = runner.execute_model_state.input_batch, runner.req_states.all_token_ids
            slots = batch.idx_mapping.repeat_interleave(batch.query_start_loc[: batch.num_reqs + 1].diff())
            texts = [tuple(ids[slot, : at + 1].tolist()) for slot, at in zip(slots, batch.positions, strict=True)]
            for layer, choices in enumerate(layers):
                note("vllm", [((layer, text), frozenset(each)) for text, each in zip(texts, choices, strict=True)])
        return output

    PlainExperts.apply, PlainWorker.execute_model = spied_apply, spied_execute


def _watch_megatron(note):
    import torch

    from hybrid_grpo.parallel.model.moe import Router

    route = Router.forward

    def spied(self, hidden, packed_seq_params):
        weights, chosen = route(self, hidden, packed_seq_params=packed_seq_params)
        spans, start = packed_seq_params.packed.spans, self.tp_group.rank() * len(hidden)
        texts = [example and (example.prompt_ids + example.ids)[: at + 1] for example, span in spans for at in span]
        preferred = (hidden[:, 0].float() @ self.weight.float().T).topk(self.topk).indices.tolist()
        used = map(frozenset, chosen.tolist())
        rows = zip(texts[start : start + len(hidden)], used, map(frozenset, preferred), strict=True)
        kind = "reference" if not self.training else "backward" if torch.is_grad_enabled() else "forward"
        note(kind, [((self.layer_number - 1, text), *experts) for text, *experts in rows if text])
        return weights, chosen

    Router.forward = spied
