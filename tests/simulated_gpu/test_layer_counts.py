import pytest

from benchmarks.layer_counts import BOTH, FORWARD, LAYOUTS, PASSES, TUNERS, count_layers

pytestmark = pytest.mark.simulated_gpu


def test_a_lora_layer_at_tp_4_has_a_full_layers_collectives_and_at_most_a_quarter_more_operators():
    counts = count_layers()
    for layout, (sequence_parallel, overlap) in LAYOUTS.items():
        for passes in PASSES:
            full, lora = (counts[layout, tuner, passes] for tuner in TUNERS)
            expected = ({FORWARD: 4, BOTH: 10} if sequence_parallel else {FORWARD: 2, BOTH: 4})[passes]
            assert lora.collectives.total() == full.collectives.total() == expected, (layout, passes)
            assert lora.launches["triton::merge_kernel"] == 1
            if not overlap:
                assert full.launches.total() < lora.launches.total() <= 1.25 * full.launches.total(), (layout, passes)
                assert lora.operators <= 1.25 * full.operators, (layout, passes)
