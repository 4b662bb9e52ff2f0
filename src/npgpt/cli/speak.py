"""npgpt speak"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from npgpt.cli.options import read_input, refuse_unused, shared_options, speech_keywords, text_argument
from npgpt.cli.terminal import note, print_json, printable, show_progress, write
from npgpt.system.files import atomic_write
from npgpt.system.progress import progress_bar

if TYPE_CHECKING:
    from npgpt.speech import SpeechModel, Voice

_MAX_TEXT_BYTES = 1 << 20  # more than the longest text takes in any encoding
_EXAMPLE = 'npgpt speak "Hello there." -m MODEL -o hello.wav'
_SPEAKING = "language", "speed", "temperature", "top_k", "top_p", "repetition_penalty", "seed", "max_tokens"


@click.command("speak")
@click.argument("text", required=False, type=text_argument)
@click.option("--text-file", metavar="FILE", help="Read the text from a file.")
@click.option("-o", "--output", metavar="FILE", help="A WAV file; or FLAC, MP3, Ogg, Opus or PCM, by its ending.")
@click.option("--voice", metavar="NAME|FILE", help="A preset, recording or saved voice.  [default: the first preset]")
@click.option("--save-voice", metavar="FILE", help="Save the voice for reuse; then no text is needed.")
@click.option("--list-voices", is_flag=True, help="Print the presets' names, and stop.")
@click.option("--language", default="en", show_default=True)
@click.option("--speed", type=float, default=1.0, help="From 0.25 to 4.")
@click.option("--base", metavar="MODEL", help="A whole XTTS-v2 model, for what a GPT-only or quantised one lacks.")
@click.option("--temperature", type=float, help="0 is greedy.  [default: the model's]")
@click.option("--top-k", type=int, help="[default: the model's]")
@click.option("--top-p", type=float, help="[default: the model's]")
@click.option("--repetition-penalty", type=float, help="[default: the model's]")
@click.option("--seed", type=int, help="Makes the output repeatable.")
@click.option("--max-tokens", type=int, help="Audio codes for each piece of the text; 21.5 make a second.")
@shared_options("encoding", "required_model", "speech_loading", "json")
def command(text: str | None, output: str | None, as_json: bool, **flags: Any) -> None:
    """Turn text into speech with XTTS-v2.

    The text is TEXT; without one, or if it is "-", it comes from --text-file or stdin.
    """
    from npgpt.speech import load_speech
    from npgpt.speech.languages import find_language

    if flags["list_voices"]:
        refuse_unused(["output", "voice", "save_voice"], "with --list-voices")
    if output is not None:
        text = read_input(text, flags["text_file"], flags["encoding"], "text", _EXAMPLE, _MAX_TEXT_BYTES)
    elif text is not None or not (flags["list_voices"] or flags["save_voice"]):
        raise click.UsageError("say where the audio goes: -o OUT.wav")
    else:
        refuse_unused(["text_file", "encoding"], "without -o OUT.wav")
    find_language(flags["language"])
    with load_speech(flags["model"], base=flags["base"], **speech_keywords(flags)) as model:
        if flags["list_voices"] and as_json:
            return print_json({"voices": model.voices})
        if flags["list_voices"]:
            return write("".join(printable(name) + "\n" for name in model.voices))
        voice = _find_voice(model, flags["voice"])
        if flags["save_voice"]:
            model.resolve_voice(voice).save(flags["save_voice"])
        figures = {} if output is None else _speak(model, text or "", voice, output, flags)
    if as_json:
        print_json(figures)
    return None


def _find_voice(model: "SpeechModel", name: str | None) -> "Voice | str | None":
    """Load or clone the voice in a file. A preset's name is returned as it is, for the model to look up."""
    from npgpt.speech.voice import Voice, is_voice_file

    if name in model.voices or name is None or not (Path(name).suffix or os.path.exists(name)):
        return name
    return Voice.load(name) if is_voice_file(name) else model.clone(name)


def _speak(
    model: "SpeechModel", text: str, voice: "Voice | str | None", output: str, flags: dict[str, Any]
) -> dict[str, Any]:
    from npgpt.speech.audio import encode, format_of, join

    start, first, chunks = time.perf_counter(), 0.0, []
    stream = model.stream(text, voice=voice, **{name: flags[name] for name in _SPEAKING})
    with atomic_write(output) as file, progress_bar(show_progress(), "speaking", None, " samples") as advance:
        for chunk in stream:
            first = first or time.perf_counter() - start
            chunks.append(chunk)
            advance(len(chunk.samples))
        audio, elapsed = join(chunks, model.sample_rate), time.perf_counter() - start
        file.write(encode(audio, format_of(output)))
    note(f"[{audio.seconds:.2f} s of audio in {elapsed:.2f} s, the first after {first:.2f} s; saved as {output}]")
    return {"output": output, "audio_s": audio.seconds, "elapsed_s": elapsed, "first_audio_s": first}
