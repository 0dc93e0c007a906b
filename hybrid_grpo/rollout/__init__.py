"""Samplers, and everything that imports vLLM."""
