"""Runs the apps of client_apps.py against a real `npgpt serve`, and can record their requests for the tests to replay.

    python -m scripts.checks.check_clients [--record] [--only APP ...] [flags of `npgpt serve`]

The client libraries need an environment of their own:

    python -m venv ~/.cache/npgpt-peers/clients
    ~/.cache/npgpt-peers/clients/bin/pip install openai langchain langchain-openai "pydantic-ai-slim[openai]" \\
        instructor llama-index-core llama-index-llms-openai-like llama-index-embeddings-openai-like \\
        anthropic ollama langchain-ollama llama-index-llms-ollama
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.support.server_process import serve

RECORD = Path(__file__).parents[2] / "tests" / "server" / "client_requests.jsonl"
QUIET = {
    **dict.fromkeys(("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "ANTHROPIC_OPEN_TELEMETRY"), "false"),
    **{"OTEL_SDK_DISABLED": "true", "NO_PROXY": "*"},
}
HIDDEN = ("NPGPT_API_KEY", "PYTHONPATH", "OPENAI_", "ANTHROPIC_", "OLLAMA_")  # the start of variables' names
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--python", default=Path.home() / ".cache/npgpt-peers/clients/bin/python")
    parser.add_argument("--record", action="store_true", help=f"write these apps' requests to {RECORD.name}")
    parser.add_argument("--only", nargs="+", default=[], metavar="APP")
    args, flags = parser.parse_known_args()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(HIDDEN)}
    source = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    with serve(args.model, "--name", "local", "-m", EMBEDDER, *flags, env=environment | source) as server:
        apps = [args.python, Path(__file__).with_name("client_apps.py"), RECORD if args.record else os.devnull]
        address = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        status = subprocess.run([*apps, *args.only], env=environment | QUIET | address).returncode
        print(*(line for line in server.log().splitlines() if "info:" not in line), sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
