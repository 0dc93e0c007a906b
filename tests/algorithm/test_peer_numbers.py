"""The formulas give what ms-swift and TRL computed from the same inputs."""

import json
from itertools import batched, compress
from pathlib import Path

import pytest
import torch

from hybrid_grpo.algorithm.advantages import advantages
from hybrid_grpo.algorithm.importance import LossInputs
from hybrid_grpo.algorithm.losses import completion_weights, token_losses
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Score
from tests.support.samples import sample

NUMBERS = json.loads(Path(__file__).with_name("peer_numbers.json").read_text())
BATCHES, REWARDS = ({entry["id"]: entry for entry in NUMBERS[name]} for name in ("batches", "rewards"))
MAX_COMPLETION_LENGTH = 8


def samples_of(batch, settings):
    for i, mask in enumerate(batch["mask"]):
        filtered = settings.overlong_filter and batch["truncated"][i]
        old, ref = (() if filtered else tuple(compress(batch[name][i], mask)) for name in ("old_logps", "ref_logps"))
        fields = {"mask": mask, "logprobs": batch["rollout_logps"][i], "old_logprobs": old, "ref_logprobs": ref}
        yield sample(i, [0], [0] * len(mask), batch["advantages"][i], filtered=filtered, **fields)


@pytest.mark.parametrize("case", NUMBERS["losses"], ids=lambda case: case["id"])
def test_losses_and_their_gradients(case):
    batch, settings = BATCHES["off_policy"] | BATCHES[case["batch"]], LossSettings(**case["flags"])
    samples = list(samples_of(batch, settings))
    weights = completion_weights(samples, MAX_COMPLETION_LENGTH, settings)
    terms = LossInputs.of(samples, weights, range(len(samples)), with_kl=True, device=torch.device("cpu"))
    logprobs = torch.tensor(batch["logps"], requires_grad=True)
    loss = token_losses(logprobs[torch.tensor([each.loss_mask for each in samples]).bool()], terms, settings).sum()
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-6)
    torch.testing.assert_close(logprobs.grad, torch.tensor(case["grad"]).float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", NUMBERS["advantages"], ids=lambda case: case["id"])
def test_advantages(case):
    given, scores = REWARDS[case["rewards"]], []
    for row in given["rewards"]:
        terms = [weight * value for weight, value in zip(given["weights"], row, strict=True) if value is not None]
        scores.append(Score(dict(enumerate(row)), sum(terms) if terms else None))
    found = advantages(list(batched(scores, given["G"])), given["weights"], LossSettings(**case["flags"]))
    assert found == pytest.approx(case["advantages"], abs=1e-6)


@pytest.mark.parametrize(("done", "warmup", "decay", "peak", "valley", "mu"), NUMBERS["chord_mu"])
def test_the_chord_schedule(done, warmup, decay, peak, valley, mu):
    steps = {"chord_mu_warmup_steps": warmup, "chord_mu_decay_steps": decay}
    assert chord_mu(LossSettings(chord_mu_peak=peak, chord_mu_valley=valley, **steps), done) == pytest.approx(
        mu, abs=1e-6
    )
