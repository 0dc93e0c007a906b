"""Ranks, the device, errors, and the records that the parts hand each other."""
