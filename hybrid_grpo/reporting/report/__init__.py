"""`hybrid-grpo report`: one run's folder, or several, as one page. Nothing here imports torch."""
