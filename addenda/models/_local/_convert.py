"""Converting a SmolLM checkpoint from safetensors to GGUF, for networks that serve no GGUF file.

llama.cpp's own converter needs PyTorch, which is larger than the model. One tensor is in memory at
a time.
"""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from attrs import frozen

from addenda.errors import ModelError

_Type = gguf.GGMLQuantizationType
QUANTS = {"Q4_0": _Type.Q4_0, "Q8_0": _Type.Q8_0}
# By a checkpoint's model type and vocabulary size: llama.cpp's name for how it splits text.
_PRE_TOKENIZERS = {("llama", 49_152): "smollm", ("smollm3", 128_256): "smaug-bpe"}
_ROWS_AT_ONCE = 4096


@frozen
class _Tensor:
    name: str  # as GGUF has it
    bits: Any  # of bfloat16 values, mapped from the file
    kind: gguf.GGMLQuantizationType

    @property
    def size(self) -> int:
        values, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return int(math.prod(self.bits.shape) // values * block_bytes)


def check_convertible(config: dict[str, Any], repository: str) -> None:
    if (config.get("model_type"), config.get("vocab_size")) not in _PRE_TOKENIZERS:
        raise ModelError(
            f"{repository} has no GGUF file, and only SmolLM2 and SmolLM3 can be converted here; "
            "name a repository with GGUF files of it"
        )


def convert(
    checkpoint: Path, target: Path, quant: str, on_bytes: Callable[[int, int], object]
) -> None:
    """Write the checkpoint to `target` as a quantized GGUF file.

    `on_bytes` gets how many bytes are written, and how many there will be.
    """
    config = json.loads((checkpoint / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    tensors = list(_tensors(checkpoint, config["num_hidden_layers"], QUANTS[quant]))
    writer = gguf.GGUFWriter(target, config["model_type"])
    try:
        _add_dimensions(writer, config)
        _add_tokenizer(writer, checkpoint, config)
        for tensor in tensors:
            shape, float32 = tensor.bits.shape, np.dtype(np.float32)
            writer.add_tensor_info(tensor.name, shape, float32, tensor.size, tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(tensor.size for tensor in tensors)
        for tensor in tensors:
            writer.write_tensor_data(_quantized(tensor, head_size))
            on_bytes(done := done + tensor.size, total)
    finally:
        writer.close()


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for key, number in {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
    }.items():
        writer.add_uint32(f"{writer.arch}.{key}", number)
    writer.add_float32(f"{writer.arch}.rope.freq_base", config["rope_theta"])
    writer.add_float32(f"{writer.arch}.attention.layer_norm_rms_epsilon", config["rms_norm_eps"])


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    spec = json.loads((checkpoint / "tokenizer.json").read_bytes())
    texts = {number: text for text, number in spec["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for added in spec["added_tokens"]:
        texts[added["id"]] = added["content"]
        # A control token is left out of replies, which `<think>` and `<tool_call>` must not be.
        special = added["special"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"], config["vocab_size"]])
    writer.add_token_list([texts[number] for number in range(len(texts))])
    writer.add_token_types([kinds[number] for number in range(len(texts))])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)  # and the chat template


def _tensors(checkpoint: Path, layers: int, kind: gguf.GGMLQuantizationType) -> Iterator[_Tensor]:
    naming = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, layers)
    for shard in sorted(checkpoint.glob("*.safetensors")):
        # The format is a length, that much JSON, and then the values. Its library cannot give
        # numpy a bfloat16.
        mapped = np.memmap(shard, np.uint8, "r")
        start = 8 + int.from_bytes(mapped[:8].tobytes(), "little")
        for key, entry in json.loads(mapped[8:start].tobytes()).items():
            if key == "__metadata__":
                continue
            if entry["dtype"] != "BF16":
                raise ValueError(f"{key} is {entry['dtype']}, not BF16")
            first, last = (start + offset for offset in entry["data_offsets"])
            bits = mapped[first:last].view("<u2").reshape(entry["shape"])
            name = naming[key.removesuffix(".weight")]
            # The embedding also scores the output, where coarse rounding does most harm.
            finer = _Type.F32 if bits.ndim == 1 else _Type.Q8_0 if name == "token_embd" else None
            yield _Tensor(f"{name}.weight", bits, kind if finer is None else finer)


def _quantized(tensor: _Tensor, head_size: int) -> Any:
    bits = tensor.bits
    if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
        bits = bits[_rope_order(len(bits), head_size)]
    parts = (bits[row : row + _ROWS_AT_ONCE] for row in range(0, len(bits), _ROWS_AT_ONCE))
    # A bfloat16 is the upper half of a float32.
    floats = ((part.astype(np.uint32) << 16).view(np.float32) for part in parts)
    return np.concatenate([gguf.quantize(part, tensor.kind) for part in floats])


def _rope_order(rows: int, head_size: int) -> Any:
    """The order in which llama.cpp needs the rows of a query or key matrix.

    Transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours.
    """
    head, row = np.divmod(np.arange(rows), head_size)
    return head * head_size + row // 2 + row % 2 * (head_size // 2)
