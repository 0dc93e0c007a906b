"""`hybrid-grpo report`: a run's folder as one page. Nothing here imports torch."""
