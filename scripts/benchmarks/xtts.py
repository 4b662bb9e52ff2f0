"""Time npgpt and coqui-tts on an XTTS-v2 folder, each in a process of its own. Unix only.

python -m scripts.benchmarks.xtts FOLDER [--peer COQUI_PYTHON]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ORACLE = "scripts.goldens.xtts_oracle"
TEXT = "The swift brown hare jumps over the lazy dog, and then it rests."


def measure(args):
    from npgpt import load_speech

    start = time.perf_counter()
    quant = None if args.measure == "float32" else args.measure
    with load_speech(args.folder, quant=quant, threads=args.threads) as model:
        model.speak(TEXT, temperature=0, max_tokens=3)
        times, seconds = [time.perf_counter()], 0
        for chunk in model.stream(TEXT, temperature=0, max_tokens=args.codes):
            times.append(time.perf_counter())
            seconds += chunk.seconds
    speak, first = times[-1] - times[0], times[1] - times[0]
    return {"audio_s": seconds, "speak_s": speak, "first_audio_s": first, "ready_s": times[0] - start}


def run(*command):
    """Run a module in a child process. Return the JSON on its last line, and its peak memory."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[2]} failed")
    return json.loads(output.splitlines()[-1]) | {"peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="the Python of an environment with coqui-tts")
    parser.add_argument("--precisions", nargs="+", default=["int4", "float32"], choices=["int4", "int8", "float32"])
    parser.add_argument("--codes", type=int, default=108, help="21.5 make a second")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args)))
        return
    shared, results = (args.folder, "--codes", args.codes, "--threads", args.threads), {}
    for precision in args.precisions:
        ours = sys.executable, "-m", __spec__.name, *shared, "--measure", precision
        if precision != "float32":  # this quantises, unless an earlier load has left its result in the cache
            results[f"npgpt {precision}, first run"] = run(*ours)
        results[f"npgpt {precision}"] = run(*ours)
    if args.peer:
        results["coqui-tts float32"] = run(args.peer, "-m", ORACLE, "time", *shared, "--text", TEXT)
    print("| engine | audio, s | real-time factor | first audio, s | peak memory, MiB | load and warm-up, s |")
    print("|---|---|---|---|---|---|")
    for name, each in results.items():
        speed = f"{each['audio_s']:.1f} | {each['speak_s'] / each['audio_s']:.2f} | {each['first_audio_s']:.2f}"
        print(f"| {name} | {speed} | {each['peak'] / 2**20:.0f} | {each['ready_s']:.1f} |")


if __name__ == "__main__":
    main()
