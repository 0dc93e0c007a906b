"""The progress bar and the files of a run's folder."""
