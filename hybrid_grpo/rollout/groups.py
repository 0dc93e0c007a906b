"""A step's prompts, turned into groups of completions."""

from collections.abc import Callable, Sequence
from itertools import product

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.algorithm.batching import share
from hybrid_grpo.rollout.sampler import Request, Response, Sampler, SamplingOptions
from hybrid_grpo.runtime.records import Completion, Group, Prompt
from hybrid_grpo.runtime.seeds import derive_seed


def sample_groups(
    sampler: Sampler,
    prompts: Sequence[tuple[int, Prompt]],
    *,
    num_generations: int,
    options: SamplingOptions,
    seed: int,
    tokenizer: PreTrainedTokenizerBase,
    on_group: Callable[[Group], None] | None = None,
) -> list[Group]:
    """This replica's groups on its leader, and none on its other ranks.

    `prompts` is the whole step's (group id, prompt) list, the same on every rank. Shares are consecutive, so the ranks'
    results, joined in rank order, are in the order of `prompts`. The leader calls `on_group` with each group as soon
    as its last completion has finished.
    """
    replica = sampler.replica
    mine = share(prompts, replica.index, replica.count)
    requests = [
        Request(number, prompt.ids, derive_seed(seed, group, index), options)
        for number, ((group, prompt), index) in enumerate(product(mine, range(num_generations)))
    ]
    sampler.submit(requests)
    finished: list[dict[int, Completion]] = [{} for _ in mine]
    groups: dict[int, Group] = {}
    while len(groups) < len(mine):
        for response in sampler.step():
            place, index = divmod(response.request_id, num_generations)
            # Ids that the tokenizer lacks give no text, and a character that was cut short gives U+FFFD.
            text = tokenizer.decode(response.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            members = finished[place]
            members[index] = Completion(
                response.ids, response.logprobs, response.finish_reason, text, sampler.policy_version
            )
            if len(members) == num_generations:
                groups[place] = Group(*mine[place], tuple(members[index] for index in range(num_generations)))
                if on_group and replica.is_leader:
                    on_group(groups[place])
    return [groups[place] for place in range(len(mine))] if replica.is_leader else []


def complete(sampler: Sampler, requests: Sequence[Request]) -> list[Response]:
    """Run an idle sampler until the leader's requests have finished, and return their responses in the same order."""
    requests = sampler.replica.from_leader(requests)
    sampler.submit(requests)
    finished: list[Response] = []
    while len(finished) < len(requests):
        finished += sampler.step()
    by_id = {response.request_id: response for response in finished}
    return [by_id[request.id] for request in requests]
