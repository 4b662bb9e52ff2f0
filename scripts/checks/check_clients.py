"""Runs the apps of client_apps.py against a real `npgpt serve`, and can record their requests for the tests to replay.

    python -m scripts.checks.check_clients [--record] [--only APP ...]

The client libraries need an environment of their own:

    python -m venv ~/.cache/npgpt-peers/clients
    ~/.cache/npgpt-peers/clients/bin/pip install openai langchain langchain-openai "pydantic-ai-slim[openai]" \\
        instructor llama-index-core llama-index-llms-openai-like llama-index-embeddings-openai-like
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from tests.support.server_process import serve

RECORD = Path(__file__).parents[2] / "tests" / "server" / "client_requests.jsonl"
QUIET = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true", "NO_PROXY": "*"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--python", default=Path.home() / ".cache/npgpt-peers/clients/bin/python")
    parser.add_argument("--record", action="store_true", help=f"write the requests to {RECORD.name}")
    parser.add_argument("--only", nargs="+", default=[], metavar="APP")
    args, flags = parser.parse_known_args()
    environment = {name: value for name, value in os.environ.items() if name not in ("NPGPT_API_KEY", "PYTHONPATH")}
    with serve(args.model, "--quant", "int4", "--name", "local", "--pooling", "mean", *flags) as server:
        apps = [args.python, Path(__file__).with_name("client_apps.py"), RECORD if args.record else os.devnull]
        address = {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        status = subprocess.run([*apps, *args.only], env=environment | QUIET | address).returncode
        print(server.log())
    return status


if __name__ == "__main__":
    sys.exit(main())
