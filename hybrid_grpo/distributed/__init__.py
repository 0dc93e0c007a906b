"""Starts a job's ranks, connects them, and watches for hangs, failures and stop signals."""
