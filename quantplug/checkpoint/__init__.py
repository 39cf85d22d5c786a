"""Reads and writes a model's folder, on disk or on a hub, for both vLLM and transformers."""
