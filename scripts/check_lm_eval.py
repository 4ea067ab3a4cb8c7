"""Check that lm-evaluation-harness scores a model through pdloop as it does through transformers.

Install `lm-eval[api,hf]` in an environment of its own, and name its command:

.venv/bin/python scripts/check_lm_eval.py --lm-eval ENVIRONMENT/bin/lm_eval [MODEL]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("bench")))
from lib import SMOLLM
from lib.serving import metrics, serve

TOLERANCE = 1e-3  # of a log-likelihood, in float32
_PAIRS = """France:Paris Japan:Tokyo Kenya:Nairobi Peru:Lima Togo:Lomé Iceland:Reykjavík
Canada:Ottawa Australia:Canberra Egypt:Cairo Colombia:Bogotá Mongolia:Ulaanbaatar
Moldova:Chișinău Bhutan:Thimphu Cameroon:Yaoundé Paraguay:Asunción Slovenia:Ljubljana"""
CAPITALS = dict(pair.split(":") for pair in _PAIRS.split())
RUNS = [("cold", "huggingface"), ("warm", "huggingface"), ("warm", "remote")]  # cache, tokenizer
Scores = tuple[float, list[float]]  # the accuracy, and the log-likelihood of each answer


def write_task(folder: Path) -> None:
    """Every question has the same long opening, so that the prefix cache holds pages of it."""
    chance, rows = random.Random(0), []
    for country, capital in CAPITALS.items():
        choices = chance.sample([city for city in CAPITALS.values() if city != capital], 3)
        choices.insert(answer := chance.randrange(4), capital)
        rows.append(json.dumps({"country": country, "choices": choices, "answer": answer}))
    (folder / "capitals.jsonl").write_text("\n".join(rows))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "Each question names a country, and its answer is the capital city. " * 3,
        "doc_to_text": "Question: What is the capital of {{country}}?\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "capitals.yaml").write_text(json.dumps(task))


def evaluate(lm_eval: str, folder: Path, backend: str, **arguments: object) -> Scores:
    output = Path(tempfile.mkdtemp(dir=folder))
    spelled = ",".join(f"{name}={value}" for name, value in arguments.items())
    command = [lm_eval, "--model", backend, "--model_args", spelled, "--device", "cpu"]
    command += ["--tasks", "capitals", "--include_path", str(folder), "--batch_size", "4"]
    command += ["--log_samples", "--output_path", str(output)]
    if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(ended.stderr)
    (samples,) = output.rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    likelihoods = [float(score) for row in rows for score, _ in row["filtered_resps"]]
    return sum(row["acc"] for row in rows) / len(rows), likelihoods


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--lm-eval", required=True, help="the harness's command")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, serve(args.model, "--dtype", "float32") as server:
        write_task(folder := Path(name))
        run = partial(evaluate, args.lm_eval, folder)
        accuracy, expected = run("hf", pretrained=args.model, dtype="float32")
        print(f"hf: accuracy {accuracy:.4f} over {len(expected)} answers")
        served, agreed = {"model": args.model, "base_url": f"{server.url}/v1/completions"}, []
        for cache, tokenizer in RUNS:
            ours, likelihoods = run("local-completions", **served, tokenizer_backend=tokenizer)
            worst = max(abs(a - b) for a, b in zip(likelihoods, expected, strict=True))
            agreed.append(ours == accuracy and worst <= TOLERANCE)
            print(f"{cache} cache, {tokenizer} tokenizer: accuracy {ours:.4f}, off by {worst:.1e}")
        if metrics(server)["resumes_total"] or not all(agreed):
            sys.exit("pdloop does not agree with transformers")


if __name__ == "__main__":
    main()
