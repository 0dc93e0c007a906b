"""Moves weights between layouts: from files to the trainer, from the trainer to a sampler, and back to files.

A `Layout` says who holds which slice, `plan` lists the copies between two layouts, and `Transfer` runs them.
"""
