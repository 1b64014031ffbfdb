"""`engine.generate` gives the tokens of the model's own `generate`."""

import pytest
import torch
import torch.distributed as dist
import transformers
from support.families import VOCAB, tiny_model
from support.ranks import on_ranks
from torch import nn

import stagewise

IDS = torch.tensor([[0, 0, 5, 9, 7], [3, 8, 4, 6, 11]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS > 0).long(), "max_new_tokens": 7, "pad_token_id": 0}
OPTIONS = [{"do_sample": False}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}, {"use_cache": False}]


def start(module, **config):
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}} | config
    return stagewise.initialize(model=module, config=config)[0]


def all_ways(model, seed):
    found = []
    for options in OPTIONS:
        torch.manual_seed(seed)
        found.append(model.generate(**INPUTS, **options).tolist())
    result = model.generate(
        **INPUTS, do_sample=False, return_dict_in_generate=True, output_logits=True, output_hidden_states=True
    )
    return found, result.logits, result.hidden_states


def generate_from(folder, stages, arguments):
    expected = all_ways(transformers.AutoModelForCausalLM.from_pretrained(folder), 0)
    engine = start(stagewise.from_pretrained(folder, stages, **arguments))
    torch.testing.assert_close(all_ways(engine, dist.get_rank()), expected)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "mixtral", "gemma3n_text", "qwen3_next"])
def test_families(tmp_path, family):
    model = tiny_model(family)
    model.config.output_router_logits = False  # with it, Transformers cannot generate from padded rows
    model.save_pretrained(tmp_path)
    on_ranks(3, generate_from, tmp_path, 3, {})


@pytest.mark.parametrize(
    ("ranks", "arguments"),
    [
        (4, {}),
        (2, {"placement": "v"}),
        (2, {"blocks": ["model.layers.*"]}),
        (4, {"topology": stagewise.PipeModelDataParallelTopology(2, 2, 1)}),
    ],
    ids=["replicas", "a V", "the general splitter", "tensor parallelism"],
)
def test_layouts(tmp_path, ranks, arguments):
    tiny_model("llama").save_pretrained(tmp_path)
    on_ranks(ranks, generate_from, tmp_path, 2, arguments)


def train_and_generate(config):
    engine = start(stagewise.split(tiny_model("llama", lora=True), 2), **config)
    for _ in range(2):
        before = engine.generate(**INPUTS, return_dict_in_generate=True, output_logits=True).logits[0]
        engine.train_batch(iter([{"input_ids": IDS, "labels": IDS}]))
    assert engine.module.training
    return (
        before,
        engine.generate(**INPUTS, return_dict_in_generate=True, output_logits=True).logits[0],
        engine.full_state_dict(),
    )


@pytest.mark.parametrize(("config", "tolerance"), [({}, 1e-5), ({"bf16": {"enabled": True}}, 3e-2)])
def test_it_uses_the_trained_adapters(config, tolerance):
    before, after, state = on_ranks(2, train_and_generate, config)[0]
    (model := tiny_model("llama", lora=True).eval()).load_state_dict(state)
    expected = model.generate(**INPUTS, return_dict_in_generate=True, output_logits=True).logits[0]
    torch.testing.assert_close(after, expected, rtol=0, atol=tolerance)
    assert not torch.equal(before, after)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.past = nn.Linear(8, 8), None

    def forward(self, hidden):
        self.past = hidden if self.past is None else torch.cat([self.past, hidden], 1)
        return self.linear(self.past.cumsum(1)[:, -hidden.shape[1] :]).tanh()


class HandWritten(nn.Module):
    """It reads its position from the last block's cache, and multiplies by its embedding directly."""

    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(VOCAB, 8), nn.Sequential(*(Summing() for _ in range(4)))

    def forward(self, ids, is_new=True):
        for block in self.blocks if is_new else ():
            block.past = None
        position = 0 if is_new else self.blocks[-1].past.shape[1]
        return self.blocks(self.table(ids) + 0.3 * position) @ self.table.weight.T

    def generate(self, ids, count):
        for step in range(count):
            logits = self(ids[:, -1:] if step else ids, not step)[:, -1]
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
        return ids


def hand_written():
    model = HandWritten()
    torch.manual_seed(1)
    expected = model.generate(IDS, 6)
    engine = start(stagewise.split(model, 2, example=IDS, compute_loss=lambda model, ids: model(ids).sum()))
    torch.manual_seed(1)
    assert torch.equal(engine.generate(IDS, 6), expected)


def test_a_hand_written_model():
    on_ranks(2, hand_written)


def mistakes():
    model = tiny_model("llama").eval()
    expected, engine = model.generate(**INPUTS), start(stagewise.split(model, 2))

    def fail(*_):
        raise ValueError("broken block")

    with pytest.raises(stagewise.PipelineError, match="max_new_tokes"):
        engine.generate(IDS, max_new_tokes=2)
    with pytest.raises(stagewise.PipelineError, match="inputs with checksum"):
        engine.generate(IDS + engine.stage_id, max_new_tokens=2)
    with pytest.raises(stagewise.PipelineError, match="The stages run different code"):
        engine.generate(IDS, max_new_tokens=2 + engine.stage_id)
    with (
        model.model.layers[-1].mlp.register_forward_hook(fail),
        pytest.raises(stagewise.PipelineError, match="broken block"),
    ):
        engine.generate(**INPUTS)
    assert torch.equal(engine.generate(**INPUTS), expected)
    with pytest.raises(stagewise.ConfigError, match="no generate"):
        start(stagewise.PipelineModule([nn.Linear(2, 2), nn.Linear(2, 2)], 2)).generate(IDS)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_mistake_raises_on_every_rank_and_leaves_the_engine_usable(ranks):
    on_ranks(ranks, mistakes)
