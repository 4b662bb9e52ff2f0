"""Inside someone's app: threads, asyncio, child processes, Ctrl-C, exit and imports."""

import asyncio
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import npgpt
from tests.support.tiny import TINY

PROMPTS = [list(range(1, 2 + 5 * n)) for n in range(16)]
OPTIONS = {"max_tokens": 12, "seed": 1, "logprobs": 2, "ignore_eos": True}
HEAVY = {"numba", "llvmlite", "asyncio", "tqdm", "jinja2", "huggingface_hub", "click", "llguidance", "fastapi", "ray"}
HEAVY |= {"chardet", "filelock"} | ({"psutil"} if sys.platform == "linux" else set())


@pytest.fixture(scope="module")
def model():
    with npgpt.load(TINY / "gpt2", threads=2) as model:
        yield model


@pytest.fixture(scope="module")
def lone(model):
    return [model.generate(prompt, **OPTIONS) for prompt in PROMPTS]


def python(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_sixteen_threads(model, lone):
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **OPTIONS), PROMPTS)) == lone


def test_asyncio(model, lone):
    async def streamed(prompt):
        return "".join([chunk.text async for chunk in model.astream(prompt, **OPTIONS)])

    async def main():
        whole = [model.agenerate(prompt, **OPTIONS) for prompt in PROMPTS]
        return await asyncio.gather(*whole, *map(streamed, PROMPTS))

    assert asyncio.run(main()) == lone + [out.text for out in lone]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_holds_the_step_lock(model, lone, monkeypatch):
    stepping, go_on, step = threading.Event(), threading.Event(), model.runtime.engine.backend.step

    def held(*arguments, **keywords):
        monkeypatch.undo()
        stepping.set()
        go_on.wait()
        return step(*arguments, **keywords)

    def child():
        with pytest.raises(npgpt.NpgptError, match="forked"):
            next(inherited)
        assert model.generate_batch(PROMPTS, **OPTIONS) == lone
        assert asyncio.run(model.agenerate(PROMPTS[9], **OPTIONS)) == lone[9]
        assert model.runtime.engine.stats().pages_used == 0
        model.close()

    monkeypatch.setattr(model.runtime.engine.backend, "step", held)
    with ThreadPoolExecutor(1) as pool:
        parent = pool.submit(asyncio.run, model.agenerate(PROMPTS[15], **OPTIONS))
        stepping.wait()
        inherited = model.stream(PROMPTS[0], **OPTIONS)
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        go_on.set()
    assert process.exitcode == 0
    assert parent.result() == lone[15] and len(list(inherited)) == 12


def test_spawn(lone, tmp_path):
    script = tmp_path / "app.py"
    script.write_text(
        textwrap.dedent(f"""
        import multiprocessing, npgpt

        def work(prompt):
            return npgpt.load({str(TINY / "gpt2")!r}).generate(prompt, **{OPTIONS})

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(work, [{PROMPTS[3]}]).logprobs)
        """)
    )
    assert subprocess.check_output([sys.executable, script], text=True, timeout=240).strip() == str(lone[3].logprobs)


def test_ctrl_c_in_a_prefill(model, lone, monkeypatch):
    bystander = model.stream(PROMPTS[4], **OPTIONS)
    next(bystander)
    run = model.runtime.engine.backend.team.run

    def interrupted(table, first, last, pause):
        monkeypatch.undo()
        run(table, first, last // 2)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(model.runtime.engine.backend.team, "run", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            model.generate([7] * 150)
    finally:
        signal.signal(signal.SIGINT, handler)
    list(bystander)
    assert bystander.result() == lone[4]
    assert model.generate_batch(PROMPTS, **OPTIONS) == lone and model.runtime.engine.stats().pages_used == 0


def test_an_idle_model_uses_no_cpu(model):
    model.generate("a", max_tokens=2)
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.1


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_a_hundred_loads_and_closes_leak_nothing():
    def use(times):
        for _ in range(times):
            with npgpt.load(TINY / "gpt2", threads=2) as model:
                model.generate([1] * 100, max_tokens=2)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return threading.active_count(), len(os.listdir("/proc/self/fd")), resident

    before, after = use(5), use(100)
    assert after[0] <= before[0] and after[1] <= before[1] and after[2] < before[2] + 10e6


@pytest.mark.parametrize("close", [True, False])
def test_memory_goes_on_close_or_with_the_last_reference(backend, close):
    gc.disable()
    try:
        model = npgpt.load(TINY / "gpt2", backend=backend)
        model.generate("a", max_tokens=2)
        parts = (
            weakref.ref(model.runtime.engine.backend),
            weakref.ref(next(iter(model.runtime.engine.backend.weights.projections.values())).parts[0].data),
        )
        model.close() if close else (model := None)
        assert [part() is None for part in parts] == [True, True]
    finally:
        gc.enable()


def test_the_process_exits_in_the_middle_of_everything():
    code = """
        import asyncio, contextlib, sys, threading, npgpt

        model = npgpt.load(sys.argv[1], threads=3)
        stream = model.stream("a", ignore_eos=True)
        next(stream)

        def forever():
            with contextlib.suppress(npgpt.NpgptError):
                while True:
                    model.generate("b")

        async def main():
            streams = [model.astream("c", ignore_eos=True) for _ in range(200)]
            await anext(streams[0])
            return streams

        threading.Thread(target=forever, daemon=True).start()
        streams = asyncio.run(main())
        print("bye")
    """
    assert python(code, TINY / "gpt2") == "bye\n"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("", HEAVY | {"numpy"}),
        ("from npgpt.cli import main; main(['--help'], standalone_mode=False)", HEAVY - {"click"}),
        ("npgpt.load(sys.argv[1], backend='numpy').generate('a', max_tokens=2)", HEAVY),
        ("npgpt.load(sys.argv[1]).generate('a', max_tokens=2)", HEAVY - {"numba", "llvmlite"}),
    ],
    ids=["import", "help", "numpy", "native"],
)
def test_imports_are_light(code, unwanted):
    modules = python(f"import sys, npgpt\n{code}\nprint(*sys.modules)", TINY / "llama").splitlines()[-1].split()
    assert "npgpt" in modules and not unwanted.intersection(modules)


def test_a_start_imports_no_other_family():
    code = "import sys, npgpt; npgpt.load(sys.argv[1], backend='numpy').generate('a'); print(*sys.modules)"
    modules = {name.removeprefix("npgpt.architectures.") for name in python(code, TINY / "gpt2").split()}
    assert "gpt2" in modules and not modules & {"llama", "bert", "gemma4", "qwen3_5", "xtts"}


def test_using_the_library_changes_no_global_setting():
    code = """
        import logging, os, signal, sys, numpy

        def settings():
            handlers = signal.getsignal(signal.SIGINT), logging.root.handlers[:]
            return dict(os.environ), numpy.geterr(), sys.getswitchinterval(), handlers

        before = settings()
        import npgpt
        npgpt.load(sys.argv[1]).generate("a", max_tokens=2)
        print(settings() == before)
    """
    assert python(code, TINY / "gpt2") == "True\n"


def test_every_public_name_resolves():
    assert [name for name in npgpt.__all__ if getattr(npgpt, name).__name__ != name] == ["Message"]  # an alias
    assert not hasattr(npgpt, "Engine")
