"""Samples and scores the validation rows. Every rank makes the same calls."""

from itertools import batched
from math import ceil

from tqdm import tqdm

from hybrid_grpo.job.records import Validation
from hybrid_grpo.reporting.eval_metrics import RowResult
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rewards.tally import Tally
from hybrid_grpo.rollout.groups import sample_groups
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.runtime.records import Group
from hybrid_grpo.runtime.seeds import derive_seed
from hybrid_grpo.runtime.world import World


def sample_rows(world: World, sampler: Sampler, validation: Validation) -> list[Group]:
    """This rank's share. A row's seeds follow from the row alone, so every evaluation of it makes the same draws."""
    generations = validation.settings.num_generations_eval or 1
    prompts = [(derive_seed(prompt.row, *prompt.ids), prompt) for prompt in validation.prompts]
    groups = []
    hidden = None if world.is_main else True  # None shows it on a terminal alone
    with tqdm(total=len(prompts), desc="eval", unit="row", disable=hidden, leave=False) as bar:
        for part in batched(prompts, ceil(validation.at_once / generations) * sampler.replica.count):
            with world.agreeing():
                groups += sample_groups(
                    sampler,
                    part,
                    num_generations=generations,
                    options=validation.sampling,
                    seed=derive_seed(validation.seed, "evaluation"),
                    tokenizer=validation.tokenizer,
                    episodes=validation.episodes,
                )
            bar.update(len(part))
    return groups


def score_rows(
    world: World, scorer: Scorer, validation: Validation, groups: list[Group]
) -> tuple[list[RowResult], Tally]:
    """Every rank's rows, in the order of the prompts."""
    with world.agreeing():
        mine = [RowResult.of(scored, validation.settings) for scored in scorer.score(groups)]
    shares, tallies = zip(*world.gather((mine, scorer.take_tally())), strict=True)
    rows = {(row.dataset, row.row): row for share in shares for row in share}
    return [rows[prompt.dataset, prompt.row] for prompt in validation.prompts], Tally.merged(tallies)
