"""Hugging Face language models: loading, hook points, tokenization and activation capture."""
