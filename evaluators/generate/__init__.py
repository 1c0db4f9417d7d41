"""Sample answers to prompts, each from a seed of its own."""

from evaluators.generate.drawing import compute
from evaluators.generate.params import Params
from evaluators.generate.planning import plan
from evaluators.generate.summary import summarise

__all__ = ["EXAMPLE", "Params", "compute", "plan", "summarise"]

EXAMPLE = """\
[models]  # each answers every prompt
baseline = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
# tuned = { base = "baseline", adapter = "adapters/r16" }

[slices.problems]
source = "problems.jsonl"  # with a column prompt, or messages
# template = "Solve {{ question }}"  # or a Jinja file: makes each prompt from the row's columns
# chat = true                        # give each prompt as a user's turn, through the chat template
# keep = ["answer"]                  # columns to copy into samples.jsonl, for a checker

# A correction round asks again where no sample was accepted:
# source = "round0.spec.json"
# verdicts = "verdicts0.jsonl"  # id, sample, accepted, feedback
# template = "{{ prompt }}{{ completion }} is wrong: {{ feedback }}"
"""
