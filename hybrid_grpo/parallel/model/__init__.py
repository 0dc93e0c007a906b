"""The Megatron modules that make up one rank's part of a model."""
