"""One rendered prompt, for a dry run to show."""

import re

from hybrid_grpo.runtime.records import Prompt

_SHOWN_AT_EACH_END = 2000  # characters
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def sample_prompt(prompt: Prompt) -> str:
    text = prompt.text
    if (hidden := len(text) - 2 * _SHOWN_AT_EACH_END) > 0:
        text = f"{text[:_SHOWN_AT_EACH_END]}\n[{hidden:,} more characters]\n{text[-_SHOWN_AT_EACH_END:]}"
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
    return f"--- the first prompt ({prompt.where}; {len(prompt.ids):,} tokens) ---\n{text}\n---"
