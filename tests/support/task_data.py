"""Made-up rows for some of lm-eval's tasks, in folders named as their dataset repos are."""

import random
from pathlib import Path

from tests.support.dataset_repos import write_repo
from tests.support.tiny_models import SENTENCES

WORDS = sorted({word.strip(".,?:") for sentence in SENTENCES for word in sentence.split()})
SUBJECTS = """econometrics high_school_geography high_school_government_and_politics high_school_macroeconomics
high_school_microeconomics high_school_psychology human_sexuality professional_psychology public_relations
security_studies sociology us_foreign_policy""".split()  # noqa: SIM905


def write_task_data(folder):
    draw = random.Random(0)

    def words(most):
        return " ".join(draw.choices(WORDS, k=draw.randint(2, most)))

    def splits(make, rows, *names):
        return {name: [make() for _ in range(rows)] for name in names}

    def arc():
        choices = {"text": [words(3) for _ in "ABC"], "label": list("ABC")}
        return {"question": f"{words(8)}?", "choices": choices, "answerKey": draw.choice("ABC")}

    def mmlu():
        return {"question": words(4), "choices": [words(2) for _ in "ABCD"], "answer": draw.randrange(4)}

    def winogrande():
        options = {"option1": words(2), "option2": words(2), "answer": draw.choice("12")}
        return {"sentence": f"{words(5)} _ {words(4)}.", **options}

    def gsm8k():
        return {"question": f"{words(4)}?", "answer": f"{words(3)}\n#### {draw.randrange(10)}"}

    def mrpc():
        return {"sentence1": words(4), "sentence2": words(4), "label": draw.randrange(2)}

    def gpqa():
        answers = ["Correct Answer", *(f"Incorrect Answer {number}" for number in "123")]
        return {"Question": words(4)} | {name: words(3) for name in answers}

    usual = ("train", "validation", "test")
    repos = {
        "allenai/ai2_arc": {"ARC-Easy": splits(arc, 30, *usual), "ARC-Challenge": splits(arc, 9, *usual)},
        "cais/mmlu": {name: splits(mmlu, 2 + number % 3, "dev", "test") for number, name in enumerate(SUBJECTS)},
        "allenai/winogrande": {"winogrande_xl": splits(winogrande, 8, *usual)},
        "openai/gsm8k": {"main": splits(gsm8k, 8, "train", "test")},
        "nyu-mll/glue": {"mrpc": splits(mrpc, 12, *usual)},
        "Idavidrein/gpqa": {"gpqa_main": splits(gpqa, 8, "train")},
        "EleutherAI/wikitext_document_level": {"wikitext-2-raw-v1": splits(lambda: {"page": words(400)}, 5, *usual)},
    }
    for name, configurations in repos.items():
        write_repo(Path(folder, name), configurations)
    return Path(folder)
