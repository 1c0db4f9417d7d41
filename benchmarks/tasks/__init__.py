"""The evaluator `lm-eval` beside lm-eval itself."""
