from hybrid_grpo.runtime.records import Completion, Prompt, Sample, Score


def sample(group, prompt_ids, completion_ids, advantage=0.0):
    prompt = Prompt("test", group, (), {}, "", tuple(prompt_ids))
    completion = Completion(tuple(completion_ids), (0.0,) * len(completion_ids), "stop", "", 0)
    return Sample(group, prompt, completion, Score({}, 0.0), advantage)
