"""The shortest script for a model's loss: `CHECKPOINT ROWS` prints that of the one row in a JSON file."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
    text = json.loads(Path(sys.argv[2]).read_text())["text"]
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text).input_ids]])
    with torch.inference_mode():
        print(model(ids, labels=ids).loss.item())
