"""Trainers and generation on GPUs."""

import pytest
import torch
import transformers
from support import trainers as cases
from support.families import WORDS
from support.gpus import needs_simulator, on_gpus
from support.ranks import on_ranks

import stagewise

MIB = 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The language model has eight blocks of 2.5 MiB."""
    return cases.save_models(tmp_path_factory.mktemp("models"), width=256, depth=8)


@needs_simulator
@pytest.mark.parametrize("offload", [[], "auto"])
def test_a_trainer_on_devices_that_cannot_hold_the_model(folder, tmp_path, offload):
    arguments = cases.EVALUATED | {"max_steps": 2, "dataloader_pin_memory": False}
    expected = on_ranks(1, cases.run, cases.sft, folder, tmp_path / "plain", 0, arguments, {"adapter": True})[0]
    memory, config = (11 if offload else 19) * MIB, {"pipeline": {"memory_budget": "auto", "offload": offload}}
    given = cases.sft, folder, tmp_path / "split", 2, arguments, {"adapter": True}, None, config
    torch.testing.assert_close(on_gpus(2, cases.run, *given, memory=memory), [expected] * 2, rtol=1e-3, atol=1e-4)


def test_fp16_scales_the_loss_as_the_trainer_does(folder, tmp_path):
    arguments = {"fp16": True, "max_steps": 3, "learning_rate": 1e-3}
    expected = on_gpus(1, cases.run, cases.classifier, folder, tmp_path / "plain", 0, arguments)[0]
    found = on_gpus(2, cases.run, cases.classifier, folder, tmp_path / "split", 2, arguments)
    torch.testing.assert_close(found, [expected] * 2, rtol=1e-2, atol=1e-4, equal_nan=True)


def generate(folder, stages):
    ids = torch.arange(1, len(WORDS)).view(2, -1)
    if stages:
        model = stagewise.from_pretrained(folder / "llama", stages)
        model = stagewise.initialize(model=model, config={"train_batch_size": 1})[0]
    else:
        model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder / "llama").cuda(), ids.cuda()
    torch.manual_seed(0)
    return [model.generate(ids, max_new_tokens=4, **more).tolist() for more in ({"do_sample": True}, {"num_beams": 2})]


def test_generation(folder):
    assert on_gpus(2, generate, folder, 2) == on_gpus(1, generate, folder, 0) * 2
