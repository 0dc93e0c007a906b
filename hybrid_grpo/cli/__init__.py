"""One file per command: parse, call, print. Nothing here imports torch before it has to."""
