"""The weights that training starts from.

They are random but for a head start on copying and on arithmetic. From plain random weights the
model had not begun to copy after 250 steps; from these it copies after about 50.
"""

import math
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import DeepseekV4ForCausalLM

from training.architecture import configuration

CONSTANTS = 8  # embedding values that all tokens share, standing in for the biases V4 lacks
UNROTATED = 64  # the leading values of a key, which carry no position
NUMBER_PERIODS = (2.5, 4, 7, 10, 17, 29, 50, 120)


@torch.no_grad()
def untrained(tokenizer: Tokenizer) -> DeepseekV4ForCausalLM:
    torch.manual_seed(0)
    model = DeepseekV4ForCausalLM(configuration())
    _embed(model.model.embed_tokens.weight, tokenizer)
    # The head is the embedding. Random signs keep each token from predicting itself.
    signs = torch.randn(model.config.hidden_size).sign()
    model.model.norm.weight.copy_(0.1 * signs)
    for layer in model.model.layers:
        _quieten(layer)
        _copy_what_is_attended(layer.self_attn, signs)
        if layer.mlp.is_hash:
            table = layer.mlp.gate.tid2eid
            order = torch.rand(len(table), model.config.n_routed_experts).argsort()
            table.copy_(order[:, : table.shape[1]])
    _attend_to_previous_token(model.model.layers[0].self_attn, model.config.rope_theta)
    return model


def _embed(embedding: Tensor, tokenizer: Tokenizer) -> None:
    """Random rows, but numbers also lie on circles, where adding is turning."""
    embedding.normal_()
    embedding[:, :CONSTANTS] = 2.0
    for number in range(100):
        angles = 2 * math.pi * number / torch.tensor(NUMBER_PERIODS)
        circles = 2 * torch.cat([angles.cos(), angles.sin()])
        embedding[tokenizer.token_to_id(str(number)), -len(circles) :] = circles


def _quieten(layer: Any) -> None:
    """Each block starts nearly silent, and each stream nearly keeps to itself."""
    layer.self_attn.o_b_proj.weight.mul_(0.2)
    layer.mlp.experts.down_proj.mul_(0.2)
    layer.mlp.shared_experts.down_proj.weight.mul_(0.2)
    for connection in (layer.attn_hc, layer.ffn_hc):
        streams = connection.hc_mult
        connection.fn.mul_(0.2)
        connection.base[2 * streams :] = 3 * torch.eye(streams).flatten()


def _copy_what_is_attended(attention: Any, signs: Tensor) -> None:
    """Attending to a token, in the window or compressed, raises that token's logit."""
    keys = nn.init.orthogonal_(attention.kv_proj.weight)
    nn.init.orthogonal_(attention.q_a_proj.weight)
    attention.kv_norm.weight.fill_(2.0)  # queries and keys are normalised: this sets the sharpness
    heads = attention.num_heads
    attention.o_a_proj.weight.copy_(torch.eye(UNROTATED, attention.head_dim).repeat(heads, 1))
    if attention.layer_idx > 0:
        attention.o_b_proj.weight += 0.15 * (signs * keys[:UNROTATED]).T.repeat(1, heads)
    if (compressor := attention.compressor) is not None:
        compressor.kv_proj.weight.view(-1, *keys.shape).copy_(keys)
        compressor.kv_norm.weight.fill_(1.5)


def _attend_to_previous_token(attention: Any, rope_base: float) -> None:
    """In head 0, the query is a constant key turned back by one position."""
    keys, queries = attention.kv_proj.weight, attention.q_b_proj.weight[: attention.head_dim]
    fastest = slice(UNROTATED, UNROTATED + 2 * CONSTANTS)  # the pairs that rotate most
    turns = rope_base ** (-2 * torch.arange(CONSTANTS) / (attention.head_dim - UNROTATED))
    keys[:UNROTATED, :CONSTANTS] = 0
    keys[UNROTATED:] *= 0.2
    keys[fastest][0::2, :CONSTANTS] += 1.5 * torch.eye(CONSTANTS)
    attention.kv_norm.weight[fastest] = 4.0
    nn.init.eye_(attention.q_a_proj.weight)
    queries *= 0.1
    queries[fastest][0::2, :CONSTANTS] += turns.cos().diag()
    queries[fastest][1::2, :CONSTANTS] -= turns.sin().diag()
    attention.o_b_proj.weight[:, :UNROTATED].normal_(std=0.05)
