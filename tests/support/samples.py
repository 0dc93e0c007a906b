from hybrid_grpo.records import Completion, Prompt, Sample, Score


def sample(group, prompt_ids, completion_ids, advantage=0.0, *, mask=None, logprobs=None, **fields):
    prompt = Prompt("test", group, (), {}, "", tuple(prompt_ids))
    logprobs = tuple(logprobs or (0.0,) * len(completion_ids))
    completion = Completion(tuple(completion_ids), logprobs, "stop", "", 0, mask and tuple(map(bool, mask)))
    return Sample(group, prompt, completion, Score({}, 0.0), advantage, **fields)
