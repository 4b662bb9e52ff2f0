"""Compare npgpt with coqui-tts on an XTTS-v2 folder, stage by stage.

python -m scripts.checks.compare_xtts FOLDER --peer COQUI_PYTHON
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from npgpt import load_speech
from tests.speech import recipe, stages

ORACLE = "scripts.goldens.xtts_oracle"


def compare(args, scratch):
    wav = args.wav or scratch / "reference.wav"
    if not args.wav:
        soundfile.write(wav, recipe.recording(6, 44100, 2), 44100)
    settings = "--wav", wav, "--text", args.text, "--codes", str(args.codes)
    subprocess.run([args.peer, "-m", ORACLE, "record", args.folder, scratch / "stages.npz", *settings], check=True)
    with load_speech(args.folder) as model:
        voice = model.clone(wav)
        ours = stages.record(model, voice, args.text, args.codes)
    with np.load(scratch / "stages.npz") as reference:
        if "int4 logits" in reference:
            with load_speech(args.folder / "int4", base=args.folder, nibble_order="low") as model:
                rounded = stages.record(model, voice, args.text, args.codes)
            ours |= {f"int4 {name}": values for name, values in rounded.items()}
        return {name: stages.error(ours[name], reference[name]) for name in reference}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds model.pth, config.json and vocab.json")
    parser.add_argument("--peer", required=True, help="the Python of an environment with coqui-tts")
    parser.add_argument("--wav", type=Path, help="the recording to clone; by default, a synthetic one")
    parser.add_argument("--text", default=recipe.TEXT, help="English, of at most 250 characters")
    parser.add_argument("--codes", type=int, default=40)
    with tempfile.TemporaryDirectory() as scratch:
        errors = compare(parser.parse_args(), Path(scratch))
    print("| stage | largest error / peak |\n|---|---|")
    for name, error in errors.items():
        print(f"| {name} | {'equal' if error == 0 else 'DIFFERENT' if error == np.inf else f'{error:.1e}'} |")
    if not all(error < stages.TOLERANCE for error in errors.values()):
        sys.exit(f"a stage is off by more than {stages.TOLERANCE}")


if __name__ == "__main__":
    main()
