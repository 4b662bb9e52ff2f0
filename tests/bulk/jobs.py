import json

from npgpt.bulk.job import run_job
from npgpt.loading.options import LoadOptions
from tests.support.tiny import TINY

GPT2 = TINY / "gpt2"
SEEDED = {"seed": 7, "max_tokens": 6}


def prompts(count, **fields):
    return [{"id": f"row-{n}", "prompt": "a few words " * (1 + n % 5) + str(n), **fields} for n in range(count)]


def write_rows(path, rows):
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def read_results(path):
    """In the input's order."""
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda result: result["line"])


def run(input, output, defaults=SEEDED, model=GPT2, **keywords):
    return run_job(input, output, LoadOptions(model, **{"threads": 1, **keywords}), defaults)


def results_of(input, defaults=SEEDED, model=GPT2, **keywords):
    """What one process gives, in one run."""
    output = input.with_suffix(".alone")
    run(input, output, defaults, model, **keywords)
    return read_results(output)
