"""Record transformers' and sentence-transformers' embeddings and classes, for the folders of tests/support/heads.py.

Run it in an environment with those two and npgpt:  python -m scripts.goldens.make_pooling_golden
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.support import heads


def outputs(loader, folder):
    model = loader.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    return [model(torch.tensor([tokenizer.encode(text)])) for text in heads.TEXTS]


@torch.no_grad()
def main(scratch):
    golden = {}
    for family in heads.FAMILIES:
        folder = heads.without_head(scratch / family, family)
        means = torch.stack([out.last_hidden_state[0].mean(0) for out in outputs(transformers.AutoModel, folder)])
        golden[f"{family} mean"] = torch.nn.functional.normalize(means).numpy()
        folder = heads.without_head(scratch / f"{family} classifier", family, labels=3)
        classes = outputs(transformers.AutoModelForSequenceClassification, folder)
        golden[f"{family} classes"] = torch.cat([out.logits for out in classes]).numpy()
    folders = [heads.sentence_transformer(scratch / pooling, pooling) for pooling in heads.POOLINGS]
    folders += [heads.saved_anew(scratch / name, name == "messages") for name in ("texts", "messages")]
    for folder in folders:
        model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
        golden[folder.name] = model.encode(heads.TEXTS, batch_size=1, normalize_embeddings=True)
    np.savez(heads.GOLDEN, **golden)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
