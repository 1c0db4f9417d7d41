"""Ten bfloat16 checkpoints of a real training run of SmolLM2-135M. They are trained once, and kept."""

from pathlib import Path

from benchmarks.harness import REPOSITORY, data_file
from benchmarks.scoring_inputs import SMOL, downloaded

KEPT = REPOSITORY / ".benchmark_cache" / "training-run"
CHECKPOINTS, STEPS_APART, LEARNING_RATE = 10, 10, 2e-5
BATCH, LENGTH = 2, 64


def training_run() -> list[Path]:
    folders = [KEPT / f"step-{STEPS_APART * number}" for number in range(1, CHECKPOINTS + 1)]
    if not (KEPT / "finished").exists():
        _train(folders)
        (KEPT / "finished").touch()
    return folders


def _train(folders: list[Path]) -> None:
    """On float32 master weights, as in mixed precision. Training in bfloat16 itself would round most updates away."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = downloaded(SMOL)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    text = data_file("text/wikitext2_raw_test_hfjoin.txt").read_text(encoding="utf-8")[:200_000]
    ids = torch.tensor(AutoTokenizer.from_pretrained(base)(text, verbose=False).input_ids)
    runs = ids[: len(folders) * STEPS_APART * BATCH * LENGTH].view(len(folders), STEPS_APART, BATCH, LENGTH)
    for folder, batches in zip(folders, runs, strict=True):
        for batch in batches:
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        weights = {name: weight.detach().bfloat16() for name, weight in model.named_parameters()}
        model.save_pretrained(folder, state_dict=weights)
