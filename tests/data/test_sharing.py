"""A node's ranks share one copy of the prompts."""

import pickle
import sys
import time
from dataclasses import replace
from datetime import timedelta
from types import ModuleType

import pytest

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker, load_splits
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.distributed.launch import once_per_node
from hybrid_grpo.errors import CollectiveError, UserError
from hybrid_grpo.files import SharedFile
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_tokenizer


def prompts(rows):
    data = DataSettings()
    return load_splits(PromptMaker(data, tiny_tokenizer(), 100), DatasetReader(data), EvaluationSettings(), rows).train


def on_two_nodes(world):
    world, row = replace(world, local_size=2), {"prompt": f"made by {world.rank}"}

    def refuse():
        if world.rank == 2:
            raise UserError("on the second node")

    shared = once_per_node(world, lambda: prompts([row]))
    own = once_per_node(world, lambda: prompts([row | {"check": lambda: world.rank}]))
    with pytest.raises(CollectiveError, match="on the second node"):
        once_per_node(world, refuse)
    return shared[0].columns["prompt"], own[0].columns["check"]()


def test_each_nodes_first_rank_tokenizes_unless_a_scripts_rows_cannot_be_sent():
    assert run_ranks(4, on_two_nodes) == [("made by 0", 0), ("made by 0", 1), ("made by 2", 2), ("made by 2", 3)]


def slowly_and_with_remote_code(world):
    def make():
        time.sleep(1.5 * world.is_main)
        sys.modules["remote"] = module = ModuleType("remote")  # as transformers imports a tokenizer's own code
        module.Tokenizer = type("Tokenizer", (), {"__module__": "remote"})
        return module.Tokenizer(), world.rank

    world.barrier()
    world.control.set_timeout(timedelta(seconds=0.5))
    return once_per_node(world, make)[1]


def test_ranks_wait_for_a_long_download_and_load_remote_code_themselves():
    assert run_ranks(2, slowly_and_with_remote_code) == [0, 1]


def test_a_rank_is_sent_a_few_numbers_a_row_however_large_the_rows_are():
    made = prompts({"prompt": f"Row {row}", "tests": "x" * 5000} for row in range(1000))
    sent = pickle.dumps(made)
    assert len(sent) < 32 * len(made)
    assert pickle.loads(sent)[999].columns == {"prompt": "Row 999", "tests": "x" * 5000}


def test_another_file_is_never_taken_for_the_shared_one():
    file = SharedFile()
    file.append(b"first")
    sent = pickle.dumps(file)
    del file
    other = SharedFile()  # under the same descriptor
    other.append(b"the second")
    with pytest.raises(FileNotFoundError):
        pickle.loads(sent)
