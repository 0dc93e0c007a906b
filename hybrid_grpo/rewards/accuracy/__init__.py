"""Decides whether a completion's final answer is the gold answer, for the rewards `accuracy` and `cosine`."""

from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.accuracy.compare import load_parser, same_answer
from hybrid_grpo.rewards.accuracy.find import final_answers, reply_of
from hybrid_grpo.rewards.accuracy.gold import check_golds, gold_answers
from hybrid_grpo.rewards.accuracy.words import as_choice, as_phrase, says_choice, says_phrase

__all__ = ["check_golds", "gold_answers", "is_right", "load_parser"]


def is_right(prompt: Prompt, completion: Completion) -> bool | None:
    """Return whether the completion's answer is correct, or None if the gold answer can't be parsed."""
    golds = gold_answers(prompt)
    if not golds:
        return None
    is_cut_off = completion.finish_reason == "length"
    reply = reply_of(prompt.text, completion.text, is_cut_off)
    together = [", ".join(golds)] if len(golds) > 1 else []
    return any(_gives(gold, reply, is_cut_off) for gold in [*golds, *together])


def _gives(gold: str, reply: str, is_cut_off: bool) -> bool:
    if (choice := as_choice(gold)) and (verdict := says_choice(choice, reply, is_cut_off)) is not None:
        return verdict
    if phrase := as_phrase(gold):
        return says_phrase(phrase, reply, is_cut_off)
    answers = final_answers(reply, is_cut_off)
    if len(answers) > 1 and same_answer(gold, ", ".join(answers)):  # as for the roots of an equation
        return True
    return bool(answers) and all(same_answer(gold, answer) for answer in answers)
