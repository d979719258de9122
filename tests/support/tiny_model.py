"""Models small enough to convert and run in a moment, published in the usual files."""

import json
from itertools import pairwise

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


def byte_tokenizer(words=()):
    """A token for each byte, the control tokens, and one for each of `words`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(MARKS)
    tokenizer.add_tokens([AddedToken(word) for word in words if len(tokenizer.encode(word).ids) > 1])
    return tokenizer


def configuration(**changes):
    return {
        "model_type": "smollm3",
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 288,
        "max_position_embeddings": 1024,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
    } | changes


def weights_for(config, matrix, vector):
    outer, inner, size = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = outer // config["num_attention_heads"] * config["num_key_value_heads"]
    weights = {"model.embed_tokens": matrix(size, outer), "model.norm": vector(outer)}
    if not config.get("tie_word_embeddings"):
        weights["lm_head"] = matrix(size, outer)
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm": vector(outer),
            "post_attention_layernorm": vector(outer),
            "self_attn.q_proj": matrix(outer, outer),
            "self_attn.k_proj": matrix(keys, outer),
            "self_attn.v_proj": matrix(keys, outer),
            "self_attn.o_proj": matrix(outer, outer),
            "mlp.gate_proj": matrix(inner, outer),
            "mlp.up_proj": matrix(inner, outer),
            "mlp.down_proj": matrix(outer, inner),
        }
        weights |= {f"model.layers.{index}.{name}": value for name, value in layer.items()}
    return weights


def random_weights(config):
    """Values that four bits hold exactly, so a difference from the reference is a fault and not rounding."""
    random = np.random.default_rng(0)

    def matrix(rows, columns):
        steps = random.integers(-7, 8, (rows, columns))
        steps[:, ::32] = -8
        return steps * random.choice([-1 / 32, 1 / 32, 1 / 64], (rows, columns // 32)).repeat(32, axis=1)

    return weights_for(config, matrix, lambda size: random.integers(4, 13, size) / 8)


def publish(folder, config, weights, tokenizer=None, dtype="BF16"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, value in weights.items():
        floats = value.astype("<f4")
        stored = {
            "F32": floats,
            "F16": floats.astype("<f2"),
            "BF16": (floats.view("<u4") >> 16).astype("<u2"),
        }
        offsets = [len(data), len(data) + stored[dtype].nbytes]
        header[f"{name}.weight"] = {"dtype": dtype, "shape": value.shape, "data_offsets": offsets}
        data += stored[dtype].tobytes()
    index = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(index).to_bytes(8, "little") + index + data)
    (folder / "config.json").write_text(json.dumps(config))
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    return folder


def publish_reciter(folder, *words, **changes):
    """A model that answers every prompt with `words`: each token predicts the next, whatever came before."""
    config = configuration(hidden_size=288, num_attention_heads=6, num_hidden_layers=1, **changes)
    tokenizer, weights = byte_tokenizer(words), weights_for(config, lambda *size: np.zeros(size), np.ones)
    weights["model.embed_tokens"] = np.eye(288)
    weights["lm_head"][tokenizer.token_to_id("<|im_end|>")] = 0.25  # the second choice everywhere
    for before, after in pairwise(tokenizer.encode(word).ids[0] for word in ("\n", *words)):
        weights["lm_head"][after, before] = 1
    return publish(folder, config, weights, tokenizer)
