"""Tiny random Transformers models, their micro-batches, and a single-process reference step."""

import tempfile

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import stagewise
from support.plain import sgd
from support.training import assert_same, own_share

transformers.logging.disable_progress_bar()

VOCAB = 67
WORDS = ["<end>", "?", "user", "assistant", "the", "cat", "dog", "sees", "a", "café", "."]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
_SIZES = {
    "vocab_size vocab_size_per_layer_input": VOCAB,
    "hidden_size n_embd n_embed d_model word_embed_proj_dim embedding_size attention_hidden_size": 32,
    "intermediate_size n_inner ffn_dim ffn_hidden_size decoder_ffn_dim dff intermediate_size_mlp": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 16,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers": 4,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads": 2,
    "head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim kv_lora_rank q_lora_rank": 8,
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input state_size": 8,
    "num_local_experts num_experts n_routed_experts rotary_dim sliding_window": 4,
    "n_group topk_group first_k_dense_replace bos_token_id eos_token_id": 1,
    "max_position_embeddings n_positions max_seq_len": 64,
    "pad_token_id layerdrop": 0,
}
_SPECIAL = {
    "codegen": {"n_head": 4},
    "deepseek_v2": {"num_key_value_heads": 4},
    "deepseek_v3": {"num_key_value_heads": 4},
    "gemma3n_text": {
        "pad_token_id": 1,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "gpt_oss": {"output_router_logits": True},
    "granitemoe": {"output_router_logits": True},
    "mamba2": {"num_heads": 8, "n_groups": 1, "chunk_size": 4},
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "olmoe": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "qwen2_moe": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "qwen3_moe": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def tiny_model(family, lora=False, **changes):
    """Return a tiny model, loaded from files with default arguments as a user would load it."""
    kind = transformers.CONFIG_MAPPING[family]
    known = kind().to_dict()
    settings = {key: size for keys, size in _SIZES.items() for key in keys.split() if key in known}
    settings |= {key: 0.0 for key, value in known.items() if "drop" in key and isinstance(value, float)}
    settings |= {"is_decoder": True} if "is_decoder" in known else {}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(kind(**settings | _SPECIAL.get(family, {}) | changes))
    if family == "rwkv":  # its embeddings start near zero, where the first norm would magnify rounding errors
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    with tempfile.TemporaryDirectory() as folder:
        model.should_save_on_this_rank = lambda _: True  # each rank has its own folder
        model.save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.name_or_path = model.config.name_or_path = ""  # the folder is gone, so PEFT must not look for it
    if not lora:
        return model
    import peft

    return peft.get_peft_model(model, lora_config())


def lora_config(**changes):
    import peft

    # Neither matrix starts at zero, or the other's gradient would be zero whatever the pipeline did.
    return peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | changes)


def padded_batches(count):
    """Return micro-batches of unequal lengths, with left and right padding."""
    generator, batches = torch.Generator().manual_seed(1), []
    for index in range(count):
        length = 7 + 2 * (index % 3)
        ids = torch.randint(2, VOCAB, (2, length), generator=generator)
        mask = torch.ones_like(ids)
        mask[0, length - 1 - index % 4 :] = 0
        mask[1, : index % 2 * 2] = 0
        labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
        batches.append({"input_ids": ids * mask, "attention_mask": mask, "labels": labels})
    return batches


def step_plainly(model, batches, optimizer, shifts=True):
    """Take one step with the model's own loss, averaged over the tokens of all micro-batches. Return that loss."""
    counts = [int((batch["labels"][:, shifts:] != -100).sum()) for batch in batches]
    total = 0.0
    for batch, count in zip(batches, counts, strict=True):
        if count:
            loss = model.train()(**batch, use_cache=False).loss * count / sum(counts)
            loss.backward()
            total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    return total


def start(model, pipeline=None, config=None, optimizer=sgd):
    sizes = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    config = sizes | {"pipeline": pipeline or {}} | (config or {})
    return stagewise.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_step(engine, alone, batches, given=None):
    """Compare one step with the reference. `given` is the engine's input, if it takes the batches in another form."""
    loss = float(engine.train_batch(own_share(engine, given or batches)))
    optimizer = vars(alone).setdefault("optimizer", sgd(alone.parameters()))  # with the earlier steps' momentum
    assert loss == pytest.approx(step_plainly(alone, batches, optimizer), rel=1e-5)
    if (got := engine.full_state_dict()) is not None:
        assert_same(got, alone.state_dict(), rounding=True)


def make_tokenizer(template=TEMPLATE):
    inner = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", chat_template=template)
