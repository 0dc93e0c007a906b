from hybrid_grpo.records import Completion, Group, Prompt

HI = {"role": "user", "content": "hi"}
FIRST = Prompt("a.jsonl", 0, (HI,), {"prompt": "hi", "tags": ["x"]}, "", (), "a.jsonl, line 1")
SECOND = Prompt("b.jsonl", 2, (HI,), {"messages": [HI], "level": 2}, "", (), "b.jsonl, line 3")
GROUPS = [
    Group(0, FIRST, (Completion((1, 2), (), "stop", "a", 0), Completion((3,), (), "length", "bb", 0))),
    Group(1, SECOND, (Completion((4,), (), "stop", "ccc", 0),)),
]


def totals(reward_manager, groups=GROUPS):
    return [score.total for group in reward_manager.score(groups) for score in group.scores]


def groups_of(*texts, **columns):
    """A row, and a group, for each text."""
    return [
        Group(row, Prompt("a.jsonl", row, (HI,), columns, "", ()), (Completion((row,), (), "stop", text, 0),))
        for row, text in enumerate(texts)
    ]
