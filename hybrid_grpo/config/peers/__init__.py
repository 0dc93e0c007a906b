"""The arguments of ms-swift and TRL: one table for each program, and their translation to our flags."""
