"""A stock GPTModel with Megatron's own layer spec, saved and loaded by Megatron's own code."""

from argparse import Namespace

import torch
import torch.nn.functional as F
import transformers
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_config import TransformerConfig

from hybrid_grpo.config.engines import ParallelSettings
from hybrid_grpo.parallel.groups import ParallelState


def stock_model(world, model_folder, tp_size, pp_size=1, dtype=torch.float32, ep_size=1):
    """With Megatron's random weights, and the vocabulary padded as Megatron-LM pads it."""
    hf = transformers.AutoConfig.from_pretrained(model_folder)
    sizes = {
        "tensor_model_parallel_size": tp_size,
        "pipeline_model_parallel_size": pp_size,
        "expert_model_parallel_size": ep_size,
    }
    grid = ParallelState.start(world, ParallelSettings(**sizes), 0)
    # Megatron's cache of angles names a CUDA device.
    RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(length, offset)
    # Megatron converts only a GPU's split sizes to NumPy, and an all-to-all takes no tensor of sizes.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=getattr(hf, "head_dim", None),
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=hf.model_type == "qwen2",
        qk_layernorm=hf.model_type.startswith("qwen3"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        use_cpu_initialization=True,
        num_moe_experts=getattr(hf, "num_experts", None),
        moe_ffn_hidden_size=getattr(hf, "moe_intermediate_size", None),
        moe_router_topk=getattr(hf, "num_experts_per_tok", 2),
        moe_token_dispatcher_type="alltoall",
        expert_tensor_parallel_size=1,
        **sizes,
    )
    multiple = 128 * tp_size
    return GPTModel(
        config,
        get_gpt_layer_local_spec(config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"),
        vocab_size=-(-hf.vocab_size // multiple) * multiple,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=grid.is_first_stage,
        post_process=grid.is_last_stage,
        parallel_output=False,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
        pg_collection=grid.groups,
    )


def load_stock(model, checkpoint):
    """Raises if the checkpoint has a key that the model lacks, or lacks one that it has."""
    metadata = dist_checkpointing.load_content_metadata(str(checkpoint)) or {}
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    state, unused, absent = dist_checkpointing.load(wanted, str(checkpoint), strict="return_all")
    spare = ("optimizer", *["decoder.layers.pre_mlp_layernorm"] * bool(model.config.num_moe_experts))
    assert not absent and all(key.startswith(spare) for key in unused), (absent, unused)
    model.load_state_dict(state["model"])


@torch.no_grad()
def stock_logits(model, tokens):
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model.eval()(tokens, torch.arange(length)[None], future)


def save_stock(model, checkpoint, metadata):
    """With what Megatron-LM saves beside a model: its arguments, and a tensor of the optimizer."""
    moment = ShardedTensor.from_rank_offsets(
        "optimizer.state.exp_avg.decoder.final_layernorm.weight", torch.ones(3), replica_id=torch.distributed.get_rank()
    )
    state = {"model": model.sharded_state_dict(metadata=dict(metadata)), "optimizer": moment, "args": Namespace(lr=1)}
    dist_checkpointing.save(state, str(checkpoint), content_metadata=metadata)
