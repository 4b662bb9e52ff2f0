"""OpenVINO on a checkpoint, exported with its default settings for a weight format.

Usage: openvino_peer.py speed MODEL int4|int8|fp16 THREADS      a worker for the benchmark
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openvino
from worker import Steps, answer

CACHE = Path.home() / ".cache" / "npgpt-peers"
GROUP, ARITHMETIC = "DYNAMIC_QUANTIZATION_GROUP_SIZE", "INFERENCE_PRECISION_HINT"
SETTINGS = {  # activations are quantised in groups; the defaults are an int8 cache, and bfloat16 where the CPU has it
    "default": {},
    "groups-of-64": {GROUP: 64},
    "groups-of-128": {GROUP: 128},
    "no-groups": {GROUP: 0},
    "float32-groups-of-64": {ARITHMETIC: "f32", GROUP: 64},
    "float32-groups-of-128": {ARITHMETIC: "f32", GROUP: 128},
    "bfloat16-cache": {"KV_CACHE_PRECISION": "bf16", GROUP: 64},
}


def exported(model, kind):
    folder = CACHE / f"{model.replace('/', '--')}.openvino-{kind}"
    if not (folder / "openvino_model.xml").exists():
        exporter = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino"]
        options = ["-m", model, "--task", "text-generation-with-past", "--weight-format", kind, folder]
        if kind == "int4":  # its default groups of 128 don't divide every width
            options[:0] = "--group-size-fallback", "adjust"
        subprocess.run([*exporter, *options], check=True, stdout=sys.stderr)
    return folder / "openvino_model.xml"


def last_token_only(graph):
    """Feed the output layer the last position alone, as OpenVINO GenAI's pipeline does."""
    head = graph.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    last = openvino.opset13.slice(head.input_value(0), [-1], [sys.maxsize], [1], [1])
    head.input(0).replace_source_output(last.output(0))
    graph.validate_nodes_and_infer_types()
    return graph


def stepper(compiled):
    request, wanted = compiled.create_infer_request(), {port.any_name for port in compiled.inputs}

    def step(ids, position):
        if position == 0:
            request.reset_state()
        sequences, end = len(ids), position + ids.shape[1]
        inputs = {
            "input_ids": ids.astype(np.int64),
            "attention_mask": np.ones((sequences, end), np.int64),
            "position_ids": np.tile(np.arange(position, end), (sequences, 1)),
            "beam_idx": np.arange(sequences, dtype=np.int32),
        }
        return request.infer({name: inputs[name] for name in wanted}, share_inputs=True, share_outputs=True)

    return step


def speed(model, kind, threads):
    core, path, engines = openvino.Core(), exported(model, kind), {}
    config = json.loads(path.with_name("config.json").read_text())
    context = config.get("n_positions") or config["max_position_embeddings"]

    def rate(workload, setting):
        if kind == "fp16" and "groups" in setting:
            return 0  # it quantises no activations
        if setting not in engines:
            options = {"INFERENCE_NUM_THREADS": int(threads), "ENABLE_HYPER_THREADING": True, **SETTINGS[setting]}
            compiled = core.compile_model(last_token_only(core.read_model(path)), "CPU", options)
            engines[setting] = Steps(stepper(compiled), context)
        return engines[setting].rate(workload)

    answer(SETTINGS, f"OpenVINO {openvino.__version__.partition('-')[0]}", rate)


if __name__ == "__main__":
    speed(*sys.argv[2:])
