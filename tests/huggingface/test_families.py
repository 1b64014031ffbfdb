"""Each family that the manual lists takes the step that it takes in one process."""

import re
from pathlib import Path

import pytest
import torch
from support.families import padded_batches, step_plainly, tiny_model
from support.plain import sgd
from support.ranks import on_ranks
from support.training import MODES

import stagewise

TESTED = """
bart bert biogpt bloom codegen cohere cohere2 deepseek_v3 exaone4 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode
gpt_neo gpt_neox gpt_oss gptj granite granitemoe jamba lfm2 llama llama4_text mamba mamba2 ministral mistral mixtral mpt
nemotron olmo olmo2 olmo3 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next smollm3 stablelm starcoder2 xglm
""".split()  # noqa: SIM905
WITH_LORA = ["gemma2", "gpt2", "llama", "mistral", "mixtral", "opt", "phi3", "qwen3"]
REPLAYED = ["gemma3n_text", "gemma4_text", "rwkv", "xlnet"]


def step_both_ways(family, lora):
    model = stagewise.split(tiny_model(family, lora), num_stages=3)
    config = {"train_batch_size": 6, "gradient_accumulation_steps": 3, "gradient_clipping": 0}
    engine, *_ = stagewise.initialize(model=model, optimizer=sgd, config=config | {"pipeline": MODES["non-reentrant"]})
    loss = float(engine.train_batch(iter(padded_batches(3))))
    if (got := engine.full_state_dict()) is not None:
        alone = tiny_model(family, lora)
        shifts = family not in ("bart", "xlnet")
        assert loss == pytest.approx(step_plainly(alone, padded_batches(3), sgd(alone.parameters()), shifts))
        torch.testing.assert_close(got, dict(alone.state_dict()), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("family", "lora"), [(name, False) for name in TESTED] + [(name, True) for name in WITH_LORA])
def test_a_step_on_three_stages(family, lora):
    on_ranks(3, step_both_ways, family, lora)


@pytest.mark.parametrize("family", REPLAYED)
def test_a_model_that_is_no_chain_of_blocks(family):
    on_ranks(3, step_both_ways, family, False)


def test_the_manual_has_these_lists():
    page = (Path(__file__).parents[2] / "docs" / "hugging-face.md").read_text(encoding="utf-8")
    for title, names in {
        "Tested": TESTED,
        "Tested with LoRA": WITH_LORA,
        "Tested, with the general splitter": REPLAYED,
    }.items():
        assert re.findall(r"`(\w+)`", re.search(rf"^\| {title} \|(.*)", page, re.MULTILINE)[1]) == names
