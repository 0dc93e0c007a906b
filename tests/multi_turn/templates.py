"""A chat template that, like Qwen3's, rewrites earlier turns."""

# The last message of the assistant gets a think block, and those before the last question lose theirs. So the text of a
# conversation never starts with that of its earlier turns.
REWRITING = (
    "{% for turn in messages %}{% set text = turn['content'] %}"
    "{% if turn['role'] == 'assistant' %}{% set text = text.split('</think>')[-1].strip() %}"
    "{% if loop.last %}{% set text = '<think></think>' + text %}{% endif %}{% endif %}"
    "{{ '<|im_start|>' + turn['role'] + '\\n' + text + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>' }}{% endif %}"
)
