"""Nothing that a script gives a split model is dropped: hooks, a micro-batch's keys, labels, routers' losses."""

import warnings
from collections import OrderedDict

import peft
import pytest
import torch
import torch.nn.functional as F
from support.families import check_step, lora_config, padded_batches, start, tiny_model
from support.plain import sgd
from support.ranks import on_ranks
from support.training import assert_same
from torch import nn

import stagewise


def add_z_loss(model, _args, output):
    output.loss = output.loss + model.training * 0.1 * output.logits.logsumexp(-1).square().mean()


def scale(_module, _args, output):
    return 1.5 * output


def hook_everywhere(model):
    inner = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    return [
        model.register_forward_hook(add_z_loss),
        inner.get_input_embeddings().register_forward_hook(scale),
        inner.model.rotary_emb.register_forward_hook(lambda _module, _args, tables: (tables[0], -tables[1])),
        inner.model.layers[3].mlp.register_forward_hook(scale),
        inner.model.norm.register_full_backward_hook(lambda _module, gradients, _: (2 * gradients[0],)),
        inner.lm_head.register_forward_pre_hook(lambda _module, args: args[0] + 0.1),
    ]


def hooks_come_and_go(lora):
    model, alone, batches = tiny_model("llama", lora), tiny_model("llama", lora), padded_batches(1) * 4
    handles = hook_everywhere(model) + hook_everywhere(alone)
    engine = start(stagewise.split(model, 2))
    check_step(engine, alone, batches)
    for handle in handles:
        handle.remove()
    check_step(engine, alone, batches)
    hook_everywhere(model), hook_everywhere(alone)
    check_step(engine, alone, batches)


@pytest.mark.parametrize("lora", [False, True])
def test_hooks_that_are_added_and_removed_at_any_time(lora):
    on_ranks(2, hooks_come_and_go, lora)


def watch_embeddings():
    model, seen, batches = tiny_model("llama"), [], padded_batches(4)
    table = model.get_input_embeddings()
    want = [(table, table(batch["input_ids"]).tolist()) for batch in batches]
    table.register_forward_hook(lambda module, _, output: seen.append((module, output.tolist())))
    engine = start(stagewise.split(model, 2))
    engine.train_batch(iter(batches))
    assert seen == (want if engine.is_first_stage() else [])


def test_a_hook_sees_its_own_module_and_only_real_values():
    on_ranks(2, watch_embeddings)


def train_a_hooks_weight():
    def build():
        model = tiny_model("llama")
        model.lm_head.temperature = nn.Parameter(torch.tensor(2.0))
        model.lm_head.register_forward_hook(lambda head, _, logits: logits * head.temperature)
        return model

    check_step(start(stagewise.split(build(), 2)), build(), padded_batches(4))


def test_a_weight_that_only_a_hook_uses():
    on_ranks(2, train_a_hooks_weight)


def train_with_a_pre_hook():
    def reverse(_model, args, kwargs):
        return args, kwargs | {"input_ids": kwargs["input_ids"].flip(0)}

    model, alone = tiny_model("llama"), tiny_model("llama")
    for each in (model, alone):
        each.register_forward_pre_hook(reverse, with_kwargs=True)
    check_step(start(stagewise.split(model, 2)), alone, padded_batches(4))


def test_a_pre_hook_on_the_model():
    on_ranks(2, train_with_a_pre_hook)


def test_hooks_that_cannot_run_are_refused():
    on_ranks(1, hook_too_late)


def hook_too_late():
    model = nn.Sequential(OrderedDict(first=nn.Linear(2, 2), last=nn.Linear(2, 2)))
    engine = start(stagewise.split(model, 1, loss_fn=F.mse_loss))
    model.register_forward_hook(scale)
    with pytest.raises((stagewise.ConfigError, stagewise.PipelineError), match="hooks of its own"):
        engine.train_batch(iter([(torch.ones(2, 2), torch.ones(2, 2))] * 4))


def hook_sharded_weights():
    def hook(block, weight):
        rows = (torch.arange(len(weight)) % 5 > 1)[:, None]
        return [
            weight.register_hook(lambda gradient: gradient * rows),
            block.mlp.down_proj.register_forward_hook(lambda _module, _args, output: output + torch.arange(32) / 99),
        ]

    model, alone, batches = tiny_model("llama"), tiny_model("llama"), padded_batches(4)
    blocks = model.model.layers[1], alone.model.layers[1]
    handles = [handle for block in blocks for handle in hook(block, block.mlp.up_proj.weight)]
    held = [block.self_attn.o_proj.weight for block in blocks]
    module = stagewise.split(model, topology=stagewise.PipeModelDataParallelTopology(1, 2, 1))
    for block in blocks:  # now a DTensor in one of them
        block.mlp.gate_proj.weight.register_hook(lambda gradient: 3 * gradient)
    engine = start(module)
    check_step(engine, alone, batches)
    for handle in handles:
        handle.remove()
    for block, weight in zip(blocks, held, strict=True):
        hook(block, weight)
    check_step(engine, alone, batches)


def test_hooks_under_tensor_parallelism():
    on_ranks(2, hook_sharded_weights)


def train_with_masks():
    engine, alone, batches = start(stagewise.split(tiny_model("llama"), 2)), tiny_model("llama"), padded_batches(4)
    for name in ("completion_mask", "assistant_masks"):
        given = [batch | {name: batch["input_ids"] % 2} for batch in batches]
        masked = [batch | {"labels": batch["labels"].where(batch["input_ids"] % 2 == 1, -100)} for batch in batches]
        check_step(engine, alone, masked, given)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.train_batch(batch | {"row_weights": torch.ones(2), "output_attentions": False} for batch in batches)
    return [str(each.message) for each in caught]


def test_masks_are_applied_and_other_keys_are_named():
    (message,) = on_ranks(2, train_with_masks)[0]
    assert "row_weights" in message
    assert "output_attentions" not in message


def train_with_own_loss(as_mean):
    def loss_of(logits, labels):
        return (labels["weights"] * (logits[:, -1, 0] - labels["scores"]) ** 2).mean()

    def loss_fn(logits, labels):
        return stagewise.Mean(3 * loss_of(logits, labels), 3) if as_mean else loss_of(logits, labels)

    labels = {"scores": torch.tensor([0.5, -1.0]), "weights": torch.tensor([1.0, 2.0])}
    alone, batches = tiny_model("mixtral").train(), padded_batches(4)
    engine = start(stagewise.split(tiny_model("mixtral"), 2, loss_fn=loss_fn))
    engine.train_batch(batch | {"labels": labels} for batch in batches)
    for batch in batches:
        output = alone(batch["input_ids"], batch["attention_mask"])
        ((loss_of(output.logits, labels) + 0.5 * output.aux_loss) / 4).backward()
    sgd(alone.parameters()).step()
    if (got := engine.full_state_dict()) is not None:
        assert_same(got, alone.state_dict(), rounding=True)


@pytest.mark.parametrize("as_mean", [False, True])
def test_a_loss_of_ones_own_gets_any_labels_and_keeps_the_routers_loss(as_mean):
    on_ranks(2, train_with_own_loss, as_mean)


def evaluate_and_load():
    alone, batches = tiny_model("llama"), padded_batches(4)
    engine = start(stagewise.split(tiny_model("llama"), 2))
    engine.module.load_state_dict({name: 0 * tensor for name, tensor in engine.module.state_dict().items()})
    assert not any(tensor.any() for tensor in (engine.full_state_dict() or {}).values())
    assert not engine.module.load_state_dict(alone.state_dict(), strict=False).missing_keys
    logits = engine.eval_batch(iter(batches), compute_loss=False)
    if engine.is_last_stage():
        torch.testing.assert_close(logits, [alone(**batch).logits for batch in batches])


def test_state_dicts_load_by_either_name_and_every_rows_logits_come_back():
    on_ranks(2, evaluate_and_load)


def train_tokens():
    def build():
        model = tiny_model("llama", tie_word_embeddings=True)
        torch.manual_seed(1)
        return peft.get_peft_model(model, lora_config(trainable_token_indices=list(range(3, 20))))

    check_step(start(stagewise.split(build(), 2)), build(), padded_batches(4))


def test_trainable_tokens_with_a_tied_head():
    on_ranks(2, train_tokens)
