"""A frozen sequence classifier as a reward: its first logit for the prompt and the completion together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError, first_line, hub_error, remote_code_fix
from hybrid_grpo.models.source import is_hub_id
from hybrid_grpo.planning.reward_models import TOKENS_PER_PASS
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    Classifier,
    RewardContext,
    RewardResult,
    describe_row,
    list_completions,
    to_reward_result,
)
from hybrid_grpo.rewards.function import Attempt, BatchReward, conversation, has_text_prompt


class ModelReward(BatchReward):
    def __init__(self, name: str, classifier: Classifier, settings: RewardSettings, context: RewardContext) -> None:
        """Load the config and the tokenizer. The weights wait for `load`, since only ranks that score need them."""
        super().__init__(name, settings)
        self._source, self._context = classifier.model, context
        self._model: Any = None
        self._trusted = settings.trust_remote_code
        self._commit = context.hub_commits.get(self._source) if isinstance(self._source, str) else None
        with self._explain_load_errors():
            if isinstance(self._source, str):
                self._source = self._check_location(self._source)
                config = AutoConfig.from_pretrained(
                    self._source, revision=self._commit, trust_remote_code=self._trusted
                )
                self._config = self._check_config(config)
            else:
                self._config = self._source.config
            self._tokenizer = classifier.tokenizer or AutoTokenizer.from_pretrained(
                self._config.name_or_path, revision=self._commit, trust_remote_code=self._trusted, mistral_format=False
            )

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        # Templates refuse an order of roles, such as a system turn, so one prompt of each order is enough.
        kinds = {(has_text_prompt(prompt), *(turn["role"] for turn in prompt.messages)): prompt for prompt in prompts}
        for prompt in kinds.values():
            try:
                self._text(prompt, Completion((), (), "stop", "Yes.", 0))
            except TemplateError as error:
                raise UserError(
                    f"{describe_row(prompt)}: the chat template of the reward model {self.name} refused this prompt "
                    f"({error}). Change its turns or --system."
                ) from error
        labels = self._config.num_labels
        return [f"The reward model {self.name} has {labels} logits. The first is the reward."] if labels > 1 else []

    def load(self) -> None:
        if self._model is None:
            model = self._read_weights() if isinstance(self._source, str) else self._source
            self._model = model.to(self._context.device).eval()

    def begin(self, groups: Sequence[Group]) -> Attempt:
        return partial(self._score, groups)

    def _score(self, groups: Sequence[Group]) -> list[RewardResult]:
        batch = list_completions(groups)
        texts = [self._text(*pair) for pair in batch]
        rows = self._tokenizer(texts, add_special_tokens=False, padding=False, verbose=False)["input_ids"]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        self._check_length(len(rows[order[0]]))
        logits: dict[int, float] = {}
        while order:
            count = max(TOKENS_PER_PASS // len(rows[order[0]]), 1)
            chunk, order = order[:count], order[count:]
            logits.update(zip(chunk, self._forward([rows[index] for index in chunk]), strict=True))
            progress.advance()
        return [
            to_reward_result(self.name, logits[index], describe_row(prompt)) for index, (prompt, _) in enumerate(batch)
        ]

    def _text(self, prompt: Prompt, completion: Completion) -> str:
        if self._context.trl_shapes and has_text_prompt(prompt):
            return prompt.columns["prompt"] + completion.text
        if not self._tokenizer.chat_template:
            raise UserError(
                f"The reward model {self.name} has no chat template. Put a chat_template.jinja in its folder."
            )
        return self._tokenizer.apply_chat_template(conversation(prompt, completion), tokenize=False)

    @torch.no_grad()
    def _forward(self, rows: list[list[int]]) -> list[float]:
        """Return each sequence's first logit. Padding doesn't change the result."""
        # A decoder reads its logit at the last token that is not config.pad_token_id. Where the config has none, an id
        # that ends no sequence is used.
        config, device = self._model.config.get_text_config(), self._context.device
        own = config.pad_token_id
        pad = own if own is not None and own >= 0 else min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_value=pad)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True)
        no_cache = {"use_cache": False} if getattr(config, "use_cache", False) else {}
        config.pad_token_id = pad
        try:
            return (
                self._model(input_ids=ids.to(device), attention_mask=mask.to(device), **no_cache).logits[:, 0].tolist()
            )
        finally:
            config.pad_token_id = own

    def _check_length(self, tokens: int) -> None:
        """Raise if a sequence exceeds a learned position table.

        On a GPU that would trigger a device assert, after which the rank could not save.
        """
        config = self._config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        if limit and tokens > limit and not getattr(config, "rope_parameters", None):
            raise ValueError(f"a prompt and its completion have {tokens} tokens, and the model takes {limit}")

    def _check_location(self, name: str) -> str:
        path = Path(name).expanduser()
        if not path.is_dir() and not is_hub_id(name):
            raise UserError(f"--reward_model {name} is not a folder. Give the one that holds config.json, or a hub id.")
        if path.is_dir() and not any(path.glob("tokenizer*")):  # transformers would make an empty one
            raise UserError(f"--reward_model {name} has no tokenizer. Copy the tokenizer's files into that folder.")
        return str(path) if path.is_dir() else name

    def _check_config(self, config: Any) -> Any:
        if not any(kind.endswith("ForSequenceClassification") for kind in config.architectures or ()):
            raise UserError(
                f"--reward_model {self.name} is a {', '.join(config.architectures or ['model'])}, with no trained head "
                "for scores. Give a ...ForSequenceClassification model, or call this one from a plugin."
            )
        return config

    def _read_weights(self) -> Any:
        dtype = self._context.flags.get("torch_dtype") or ("float32" if self._context.device == "cpu" else "bfloat16")
        with self._explain_load_errors(), progress.paused():
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._source,
                revision=self._commit,
                dtype=getattr(torch, dtype),
                output_loading_info=True,
                trust_remote_code=self._trusted,
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"--reward_model {self.name} lacks {missing[0]}, which would be random. Give all its weights."
            )
        return model

    @contextmanager
    def _explain_load_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # transformers passes on the errors of the hub client, tokenizers and safetensors
            fix = remote_code_fix(error) or "Check its files, or its name and the network."
            raise hub_error(f"--reward_model {self.name} failed to load ({first_line(error)}). {fix}", error) from error
