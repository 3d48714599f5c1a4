"""The demo model's shape, as a `transformers` DeepSeek V4.

Every size is the smallest that finback's GPU kernels accept.
"""

from transformers import DeepseekV4Config

RATIOS = (0, 0, 4, 128, 4, 128)
HASH_LAYERS = 3
VOCABULARY_SIZE = 3072
WINDOW = 128


def configuration() -> DeepseekV4Config:
    return DeepseekV4Config.from_dict(
        {
            "vocab_size": VOCABULARY_SIZE,
            "hidden_size": 128,
            "num_hidden_layers": len(RATIOS),
            "compress_ratios": list(RATIOS),
            "num_attention_heads": 2,
            "head_dim": 128,
            "qk_rope_head_dim": 64,
            "q_lora_rank": 128,
            "o_groups": 2,
            "o_lora_rank": 64,
            "sliding_window": WINDOW,
            "index_n_heads": 2,
            "index_head_dim": 128,
            # The indexer gets no gradient. Up to 2,048 tokens this keeps every row.
            "index_topk": 512,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 128,
            "num_hash_layers": HASH_LAYERS,
            "hc_sinkhorn_iters": 3,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 16.0,
                "original_max_position_embeddings": 65536,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
            },
            "tie_word_embeddings": True,  # so that copying a token is one skill, not one a token
            "initializer_range": 0.05,
            "experts_implementation": "eager",
        }
    )
