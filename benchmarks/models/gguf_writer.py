"""Writes a Llama model for llama.cpp, as f32.gguf, f16.gguf and q8_0.gguf, with no tokenizer."""

import sys
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers


def paired(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring elements, where transformers rotates a head's two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write(model: transformers.LlamaForCausalLM, kind: str, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():  # which has a tied embedding once
        weight = parameter.detach().numpy()
        if count := heads.get(name.split(".")[-2]):
            weight = paired(weight, count)
        stored = gguf.GGMLQuantizationType[kind.upper() if weight.ndim == 2 else "F32"]
        own_name = names.get_name(name, try_suffixes=(".weight",))
        writer.add_tensor(own_name, gguf.quants.quantize(weight, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    source, folder = sys.argv[1], Path(sys.argv[2])
    folder.mkdir()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for kind in "f32", "f16", "q8_0":
        write(model, kind, folder / f"{kind}.gguf")


if __name__ == "__main__":
    main()
