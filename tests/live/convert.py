"""A SmolLM2 checkpoint as an 8-bit GGUF file. llama.cpp's own converter would need PyTorch."""

import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import safetensors

Q8 = gguf.GGMLQuantizationType.Q8_0


def convert(checkpoint: Path, target: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text("utf-8"))
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    for key, number in {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
    }.items():
        writer.add_uint32(f"llama.{key}", number)
    writer.add_float32("llama.rope.freq_base", config["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])
    _add_tokenizer(writer, checkpoint)

    naming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, values in _tensors(checkpoint / "model.safetensors"):
        name = naming[key.removesuffix(".weight")]
        if name.endswith(("attn_q", "attn_k")):
            values = values[_rope_order(len(values), head_size)]
        kind = gguf.GGMLQuantizationType.F32 if name.endswith("norm") else Q8
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    spec = json.loads((checkpoint / "tokenizer.json").read_text("utf-8"))
    by_id = {number: text for text, number in spec["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in spec["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)  # and the chat template


def _tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    for key, tensor in sorted(safetensors.deserialize(path.read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{key} is {tensor['dtype']}, and only BF16 can be converted")
        # numpy has no bfloat16, which is the upper half of a float32.
        bits = np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16
        yield key, bits.view(np.float32).reshape(tensor["shape"])


def _rope_order(rows: int, head_size: int) -> np.ndarray:
    """Transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    head, row = np.divmod(np.arange(rows), head_size)
    return head * head_size + row // 2 + row % 2 * (head_size // 2)
