"""Coverage-guided fuzzing of npgpt's parsers, under caps on memory and time. Needs `pip install atheris`.

    python -m scripts.checks.fuzz [PARSER...] [--seconds 20] [--backend numpy]

Each parser runs in a process of its own, for that many seconds, which its targets share. `--list`
shows both; a target's name may stand for a parser's. An input that crashes, hangs, takes too much memory or raises
anything but an NpgptError is kept in the --findings folder; `--replay FILE` runs it again.
"""

import argparse
import importlib.util
import logging
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

MEMORY_MB = 2048
SECONDS_AN_INPUT = 10  # of processor time
SECONDS_A_HANG = 300  # by the clock, which a busy machine stretches
# The packages whose coverage guides a parser's run. Each that is added slows its start and every input.
WATCHED = {
    "batch": ("bulk",),
    "tokenizers": ("text",),
    "chat": ("text",),
    "requests": ("api", "text", "engine"),
    "dialects": ("api",),
    "serve": ("cli",),
    "prefixes": ("engine",),
    "speech": ("speech",),
    "configs": ("architectures", "binding", "loading", "engine"),
}
WATCHED_FOR_FILES = ("checkpoints", "binding")


def make_targets(name, backend):
    from tests.fuzz.parsers import PARSERS, make_target

    return {each: make_target(each, Path(tempfile.mkdtemp()), backend) for each in PARSERS.get(name, [name])}


class Session:
    """One parser's run. An input's first byte chooses the target. A fault is reported once, and the run goes on."""

    def __init__(self, name, options):
        self.name, self.options = name, options
        self.targets = list(make_targets(name, options.backend).items())
        for _, target in self.targets:
            target.write(target.seed)
            target.use()
        self.inputs, self.faults = 0, set()
        self.began, self.cpu_before = time.monotonic(), time.process_time()

    def run(self, data):
        name, target = self.targets[int.from_bytes(data[:1]) % len(self.targets)]
        began = time.process_time()
        try:
            target.works(data[1:])
            if time.process_time() - began > SECONDS_AN_INPUT:
                raise TimeoutError(f"{name} took more than {SECONDS_AN_INPUT} s")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a Rust panic is no Exception
            self.report(data, error)
        self.inputs += 1
        if (seconds := time.monotonic() - self.began) > self.options.seconds:
            spent = f"{seconds:.0f} s ({time.process_time() - self.cpu_before:.0f} s of CPU)"
            print(f"{self.name}: {len(self.faults)} faults in {self.inputs:,} inputs and {spent}", flush=True)
            os._exit(int(bool(self.faults)))

    def report(self, data, error):
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if f"src{os.sep}npgpt" in frame.filename] or frames
        if (fault := (type(error), own[-1].filename, own[-1].lineno)) not in self.faults:
            self.faults.add(fault)
            path = self.options.findings / f"{self.name}.{len(self.faults)}"
            path.write_bytes(data)
            print(f"{path}:\n{''.join(traceback.format_list(own[-2:]))}{error!r:.300}", flush=True)


def fuzz(name, options):
    import atheris

    root = Path(importlib.util.find_spec("npgpt").origin).parent
    paths = (path.relative_to(root.parent).with_suffix("") for path in root.rglob("*.py"))
    modules = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    packages = tuple(f"npgpt.{each}" for each in ("system", *WATCHED.get(name.partition("-")[0], WATCHED_FOR_FILES)))
    watched = {module for module in modules if module.startswith(packages)}
    with atheris.instrument_imports(include=["npgpt"], exclude=modules - watched, enable_loader_override=False):
        for module in sorted(watched):
            importlib.import_module(module)
    from tests.fuzz.target import mutated

    def mutate(data, limit, seed):
        generator, first, rest = random.Random(seed), bytes(data[:1]), bytes(data[1:])
        return (first + (mutated(rest, generator) if generator.random() < 0.6 else atheris.Mutate(rest, limit)))[:limit]

    logging.disable()
    warnings.simplefilter("ignore")
    session, corpus = Session(name, options), Path(tempfile.mkdtemp())
    for index, (_, target) in enumerate(session.targets):
        (corpus / str(index)).write_bytes(bytes([index]) + target.seed)
    resource.setrlimit(resource.RLIMIT_DATA, (2 * MEMORY_MB << 20,) * 2)  # memory that is claimed but not yet touched
    flags = {
        "timeout": SECONDS_A_HANG,
        "rss_limit_mb": MEMORY_MB,
        "max_len": max(len(target.seed) for _, target in session.targets) + 8192,
        "artifact_prefix": options.findings / f"{name}.",
    }
    arguments = [sys.argv[0], *(f"-{key}={value}" for key, value in flags.items()), str(corpus)]
    atheris.Setup(arguments, session.run, custom_mutator=mutate)
    atheris.Fuzz()


def replay(path, backend):
    """A finding's file is named after its parser."""
    data, targets = path.read_bytes(), list(make_targets(path.name.rpartition(".")[0], backend).items())
    name, target = targets[data[0] % len(targets)]
    print(name, "works" if target.works(data[1:]) else "is refused")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parsers", nargs="*")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--findings", type=Path, default=Path(tempfile.gettempdir()) / "npgpt-findings")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--replay", type=Path)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"  # a damaged file may name any model
    if options.child:
        return fuzz(options.child, options)
    if options.replay:
        return replay(options.replay, options.backend)
    from tests.fuzz.parsers import PARSERS, TARGETS

    if options.list:
        return print("\n".join(f"{name}: {' '.join(targets)}" for name, targets in PARSERS.items()))
    if unknown := set(options.parsers) - {*PARSERS, *TARGETS}:
        parser.error(f"there is no parser {min(unknown)}; see --list")
    options.findings.mkdir(exist_ok=True)
    failed = False
    for name in options.parsers or PARSERS:
        with tempfile.TemporaryDirectory() as scratch:  # the child ends with no cleaning up
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], f"--findings={options.findings}"]
            environment = os.environ | {"TMPDIR": scratch}
            run = subprocess.run([*command, f"--child={name}"], env=environment, capture_output=True, errors="replace")
        print(run.stdout, end="", flush=True)
        if run.returncode:
            failed = True
            if " faults in " not in run.stdout:
                print(f"{name}: STOPPED with status {run.returncode}\n{run.stderr[-1500:]}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
