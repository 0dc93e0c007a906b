"""Estimates a job's memory, and chooses parallel sizes and memory settings that fit."""
