"""A model's folder, on disk or on a hub. vLLM and transformers both go through it, so each rule exists once."""
