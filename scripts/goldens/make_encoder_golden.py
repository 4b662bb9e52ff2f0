"""Make the tiny encoders of models/encoders, and record transformers' and sentence-transformers' results for them.

Run it in an environment with those two and npgpt:  python -m scripts.goldens.make_encoder_golden
"""

import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import encoders
from tests.support.encoders import ENCODERS, LONGEST, PAIRS, TEXTS, WIDTH
from tests.support.heads import write_json

VOCAB = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *".,?:'日本", *string.ascii_lowercase]
VOCAB += [f"##{letter}" for letter in string.ascii_lowercase]
COMMON = {"vocab_size": len(VOCAB), "pad_token_id": 1, "max_position_embeddings": LONGEST, "id2label": {0: "score"}}
BERT = COMMON | {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
ROBERTA = BERT | {"max_position_embeddings": LONGEST + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-2}
CONFIGS = {  # in the spelling of the published models
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA | {"id2label": dict(enumerate("abc")), "num_hidden_layers": 1},
    "distilbert": COMMON | {"dim": WIDTH, "hidden_dim": 48, "n_layers": 2, "n_heads": 2, "activation": "gelu"},
    "mpnet": ROBERTA,
    "modernbert": BERT
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 12, "classifier_pooling": "mean"}
    | {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "classifier_activation": "silu", "norm_eps": 1e-2}
    | dict.fromkeys(("bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"), 0),
    "nomic_bert": BERT,
    "gemma3_text": BERT
    | {"use_bidirectional_attention": True, "sliding_window": 12, "num_hidden_layers": 6, "intermediate_size": 16}
    | {"num_key_value_heads": 1, "head_dim": 16, "query_pre_attn_scalar": 16, "rope_theta": 1e6},
}


def make(family):
    folder = ENCODERS / family
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config := CONFIGS[family] | {"model_type": family})
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        weight.copy_(weight * ("norm" in name.lower()) + 0.2 * torch.randn(weight.shape))
    model.save_pretrained(folder)
    (folder / "config.json").rename(folder / "saved_config.json")
    write_json(folder / "config.json", config | {"architectures": [type(model).__name__]})
    (folder / "vocab.txt").write_text("\n".join(VOCAB) + "\n", "utf-8")
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if family in ("bert", "nomic_bert") else [])]
    tokens = {"tokenizer_class": "BertTokenizer", "model_max_length": LONGEST, "model_input_names": inputs}
    write_json(folder / "tokenizer_config.json", tokens | {"pad_token": "[PAD]"})
    if family in ("modernbert", "gemma3_text"):  # for these, transformers takes no vocab.txt
        transformers.BertTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"), False)
    return folder


def record(family):
    folder = make(family)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)

    def run(*texts):
        return model(**tokenizer(*texts, truncation=True, return_tensors="pt"), output_hidden_states=True)

    return {
        f"{family} hidden": torch.cat(run(TEXTS[3]).hidden_states).numpy(),
        f"{family} classes": torch.cat([run(text).logits for text in TEXTS]).numpy(),
        f"{family} pairs": torch.cat([run(*pair).logits for pair in PAIRS]).numpy(),
    }


@torch.no_grad()
def main(scratch):
    golden = {name: values for family in encoders.FAMILIES for name, values in record(family).items()}
    cases = {family: {"family": family} for family in encoders.FAMILIES} | encoders.SETTINGS
    cases |= {f"{name} modules": {"family": name, "modules": each} for name, each in encoders.MODULES.items()}
    for name, keywords in cases.items():
        model = SentenceTransformer(str(encoders.embedder(scratch / name, **keywords)), device="cpu")
        golden[name] = model.encode(TEXTS, normalize_embeddings=True)
        if name in ("prompts", "unpooled", "dense"):
            golden[f"{name} query"] = model.encode(TEXTS, "query", truncate_dim=10, normalize_embeddings=True)
    reranker = CrossEncoder(str(ENCODERS / "bert"), device="cpu", activation_fn=torch.nn.Identity())
    golden["rerank"] = reranker.predict([(encoders.QUERY, text) for text in TEXTS])
    np.savez(encoders.GOLDEN, **golden)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
