from benchmarks.host_work import measure


def test_a_rank_receives_its_replicas_tokens_and_not_the_batch():
    completions, tokens, ranks = 128, 8192, 8
    batch_mib = completions * tokens * 16 / 2**20  # ids, and the sampler's and the reference's log-probabilities
    for tp in (1, 2):
        received = measure(ranks, tp, completions, tokens)["received_mib_by_phase"]
        assert 0 < received["reference"] < 0.6 * received["training"]
        assert received["training"] < batch_mib * tp / ranks
        assert received["distribute"] < 1.1 * batch_mib / ranks
