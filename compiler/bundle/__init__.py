"""Bundles: a compiled model with its weights, which runs with neither the model's source nor tracing."""
