"""The mathematics: one small module for each evaluator, over a shared engine."""
