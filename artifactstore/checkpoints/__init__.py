"""Checkpoints and adapters as data: described, selected, converted and averaged."""
