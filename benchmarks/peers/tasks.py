"""`tasks.py JOB RESULT`: lm-eval answers one task's requests at its best batch size.

Loading the model and the task, and building the requests, are left out of the time, as they are of ours.
"""

import json
import sys
import time
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM

job_file, result_file = map(Path, sys.argv[1:])
job, tries = json.loads(job_file.read_text()), []


def at_each_batch_size(answer):
    def timed(requests):
        for batch_size in job["batch_sizes"]:
            model.batch_size_per_gpu = batch_size
            began = time.perf_counter()
            responses = answer(requests, disable_tqdm=True)
            tries.append({"responses": responses, "seconds": time.perf_counter() - began, "batch_size": batch_size})
            if tries[-1]["seconds"] > 1.1 * min(each["seconds"] for each in tries):  # further sizes have begun to lose
                break
        return responses

    return timed


model = HFLM(job["model"], dtype="float32", device=job["device"])
model._loglikelihood_tokens([(None, [1] * 18, [2] * 18)], disable_tqdm=True)  # touches the weights once
model.loglikelihood, model.generate_until = map(at_each_batch_size, (model.loglikelihood, model.generate_until))
simple_evaluate(model, tasks=[job["task"]], num_fewshot=job["shots"], limit=job["first"], bootstrap_iters=0)
result_file.write_text(json.dumps(min(tries, key=lambda each: each["seconds"])))
