import json
from pathlib import Path

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
