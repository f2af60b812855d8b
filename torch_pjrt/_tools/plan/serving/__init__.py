"""`plan --serve`: what serving a model with vLLM would give and cost on each target."""
