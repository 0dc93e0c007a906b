"""Token log-probabilities and losses without full logits."""
