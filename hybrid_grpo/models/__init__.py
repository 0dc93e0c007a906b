"""Model families: their configuration and their table of tensors."""
