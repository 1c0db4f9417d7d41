"""`ctranslate2_scoring.py MODEL ROWS WORKERS BATCH THREADS`: its seconds and losses in float32, after loading."""

import json
import sys
import time
from pathlib import Path

import ctranslate2

model, rows_file, workers, batch_size, threads = *sys.argv[1:3], *map(int, sys.argv[3:])
generator = ctranslate2.Generator(
    model, compute_type="float32", inter_threads=workers, intra_threads=threads // workers
)
names = json.loads(Path(model, "vocabulary.json").read_text(encoding="utf-8"))
rows = [[names[token] for token in row] for row in json.loads(Path(rows_file).read_text())]
generator.score_batch([rows[0][:36]] * workers, max_batch_size=1)  # touches the weights once

began = time.perf_counter()
scored = generator.score_batch(rows, max_batch_size=batch_size, max_input_length=0)
print(json.dumps({"seconds": time.perf_counter() - began, "losses": [-sum(row.log_probs) for row in scored]}))
