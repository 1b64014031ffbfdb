"""A pipelined trainer logs and saves what the same trainer does in one process."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support import trainers as cases
from support.ranks import on_fresh_ranks, on_ranks
from support.trainers import ADAM, EVALUATED, build, figures, run

import stagewise


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cases.save_models(tmp_path_factory.mktemp("models"))


def alone(function, *arguments):
    return on_ranks(1, function, *arguments)[0]


def check(found, expected, without=(), tolerance=1e-4):
    for logs, weights in found:
        assert weights
        torch.testing.assert_close(weights, expected[1], rtol=tolerance, atol=tolerance / 10)
        pair = (
            [{k: v for k, v in entry.items() if k not in without} for entry in each] for each in (logs, expected[0])
        )
        torch.testing.assert_close(*pair, rtol=10 * tolerance, atol=tolerance)


CASES = {
    "a classifier with metrics": (cases.classifier, EVALUATED | ADAM | {"eval_on_start": True}, {}),
    "epochs that end in a short step": (
        cases.classifier,
        {"max_steps": -1, "num_train_epochs": 2, "gradient_accumulation_steps": 3},
        {},
    ),
    "SFT with tied weights": (cases.sft, EVALUATED | {"include_num_input_tokens_seen": "non_padding"}, {}),
    "SFT with LoRA and packing": (cases.sft, ADAM | {"packing": True, "max_length": 24}, {"adapter": True}),
    "DPO with LoRA": (cases.dpo, EVALUATED, {"adapter": True}),
    "DPO with a reference model": (cases.dpo, EVALUATED, {}),
    "a reward model with a new head": (cases.reward, {}, {}),
    "KTO": (cases.kto, {}, {}),
    "predict_with_generate": (cases.translation, EVALUATED | {"generation_num_beams": 2}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_two_stages(folder, tmp_path, name):
    make, arguments, more = CASES[name]
    expected = alone(run, make, folder, tmp_path / "plain", 0, arguments, more)
    check(on_ranks(2, run, make, folder, tmp_path / "split", 2, arguments, more), expected)


def test_a_trainer_with_a_teacher_and_its_own_logs(folder, tmp_path):
    expected = alone(run, cases.distillation, folder, tmp_path / "plain", 0, EVALUATED)
    assert sum("gap" in entry for entry in expected[0]) == 2
    check(on_ranks(2, run, cases.distillation, folder, tmp_path / "split", 2, EVALUATED)[:1], expected)


def test_bf16(folder, tmp_path):
    arguments = cases.sft, folder, tmp_path
    expected = alone(run, *arguments, 0, {"bf16": True}, {"adapter": True})
    check(on_ranks(2, run, *arguments, 2, {"bf16": True}, {"adapter": True}), expected)


@pytest.mark.parametrize("make", [cases.classifier, cases.sft])
def test_replicas_act_as_the_trainers_own_data_parallelism(folder, tmp_path, make):
    expected = on_ranks(2, run, make, folder, tmp_path / "plain", 0, EVALUATED | ADAM)[0]
    zero = {"zero_optimization": {"stage": 1}}
    check(on_ranks(4, run, make, folder, tmp_path / "split", 2, EVALUATED | ADAM, None, None, zero), expected)


@pytest.mark.parametrize(("make", "more"), [(cases.dpo, {}), (cases.sft, {"adapter": True})])
def test_resuming_on_other_stages_and_from_a_plain_trainer(folder, tmp_path, make, more):
    arguments = ADAM | {"save_strategy": "steps", "save_steps": 2}
    expected = alone(run, make, folder, tmp_path / "plain", 0, arguments, more)
    on_ranks(2, run, make, folder, tmp_path / "split", 2, arguments, more)
    for stages, source in ((1, "split"), (2, "plain")):
        found = on_ranks(
            stages, run, make, folder, tmp_path / "more", stages, arguments, more, tmp_path / source / "checkpoint-2"
        )
        check(found, expected, ("num_tokens", "train_loss", "total_flos"))


def stop_early(make, folder, out, stages, more):
    best = {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    best |= {
        "metric_for_best_model": "loss",
        "max_steps": 20,
        "save_total_limit": 1,
    }  # so that the best is an early one
    more = more | {"callbacks": [transformers.EarlyStoppingCallback(2)]}
    trainer = build(make, folder, out, stages, EVALUATED | ADAM | best, more)
    trainer.train()
    return trainer.state.global_step, trainer.state.best_global_step, trainer.predict(trainer.eval_dataset).predictions


@pytest.mark.parametrize(("make", "more"), [(cases.classifier, {}), (cases.sft, {"adapter": True})])
def test_early_stopping_and_the_best_model(folder, tmp_path, make, more):
    expected = alone(stop_early, make, folder, tmp_path / "plain", 0, more)
    assert expected[1] < expected[0] < 20
    for found in on_ranks(2, stop_early, make, folder, tmp_path / "split", 2, more):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        own = {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
        self.seen.append({name: each for name, each in own.items() if "lora" in name})

    def on_step_end(self, args, state, control, model, **_):
        ids = torch.tensor([[4, 5, 6]])
        self.seen.append(
            {"tokens": model.generate(input_ids=ids, max_new_tokens=3), "logits": model(ids).logits.detach()}
        )


def watch(folder, out, stages):
    trainer = build(
        cases.sft, folder, out, stages, {"max_steps": 2}, {"adapter": True, "callbacks": [watcher := Watcher()]}
    )
    trainer.train()
    trainer.train()
    trainer.model.save_pretrained(out)
    model = trainer.engine if stages else trainer.model.eval()
    tokens = model.generate(input_ids=torch.arange(4, 10).view(2, 3)[:, -1:], max_new_tokens=3)
    return [*watcher.seen, {}, {"tokens": tokens}]


def test_callbacks_see_clipped_gradients_and_can_call_the_model(folder, tmp_path):
    expected = alone(watch, folder, tmp_path / "plain", 0)
    first, second = on_ranks(2, watch, folder, tmp_path / "split", 2)
    torch.testing.assert_close([one | other for one, other in zip(first, second, strict=True)], expected)
    torch.testing.assert_close(first[1::2], second[1::2], rtol=0, atol=0)
    loaded = (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name).state_dict() for name in ("plain", "split")
    )
    torch.testing.assert_close(*loaded)


def only_predict(folder, out, stages):
    trainer = build(cases.classifier, folder, out, stages, more={"train_dataset": None})
    trainer = build(cases.classifier, folder, out, stages, more={"train_dataset": None, "model": trainer.model})
    found = trainer.predict(trainer.eval_dataset.remove_columns("label")).predictions
    return found, figures([trainer.evaluate()])


def test_predicting_without_training_or_labels(folder, tmp_path):
    torch.testing.assert_close(
        on_ranks(2, only_predict, folder, tmp_path, 2), [alone(only_predict, folder, tmp_path, 0)] * 2
    )


class ReadsLoss(transformers.Trainer):
    def training_step(self, *arguments):
        return super().training_step(*arguments).item()


class CallsModel(transformers.Trainer):
    def training_step(self, model, inputs, _count):
        self.accelerator.backward(loss := model(**inputs).loss)
        return loss.detach()


class ChangesState(transformers.Trainer):
    factor = 0

    def training_step(self, *arguments):
        self.factor += 1
        return super().training_step(*arguments)

    def compute_loss(self, *arguments, **more):
        return self.factor * super().compute_loss(*arguments, **more)


class KeepsWeights(transformers.Trainer):
    def training_step(self, model, inputs, count):
        self.weights = inputs["labels"] + 1
        return super().training_step(model, inputs, count)

    def compute_loss(self, *arguments, **more):
        return self.weights.sum() * super().compute_loss(*arguments, **more)


class MasksGradients(transformers.Trainer):
    def training_step(self, model, *arguments):
        loss = super().training_step(model, *arguments)
        if model.classifier.weight.grad is not None:
            model.classifier.weight.grad[0] = 0
        return loss


class ReducesItself(transformers.Trainer):
    def compute_loss(self, *arguments, **more):
        loss = super().compute_loss(*arguments, **more)
        dist.all_reduce(loss.detach().clone())
        return loss


def refusal(make, folder, out, arguments):
    with pytest.raises(stagewise.ConfigError) as caught:
        build(make, folder, out, 2, arguments).train()
    return str(caught.value)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (cases.classifier, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (cases.classifier, {"optim": "galore_adamw_layerwise"}, "galore_adamw_layerwise"),
        (cases.dpo, {"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        (functools.partial(cases.classifier, kind=ReadsLoss), {}, "ReadsLoss.training_step uses loss.item"),
        (
            functools.partial(cases.classifier, kind=CallsModel),
            {},
            "CallsModel.training_step calls the model's forward",
        ),
        (functools.partial(cases.classifier, kind=ChangesState), {}, "changes self.factor"),
        (functools.partial(cases.classifier, kind=KeepsWeights), {}, "changes self.weights"),
        (functools.partial(cases.classifier, kind=MasksGradients), {}, "uses gradients"),
        (functools.partial(cases.classifier, kind=ReducesItself), {}, "all_reduce() on all ranks"),
    ],
)
def test_what_cannot_work_is_refused_by_name(folder, tmp_path, make, arguments, message):
    assert all(message in each for each in on_ranks(2, refusal, make, folder, tmp_path, arguments))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trainer_class": torch.nn.Linear}, "but got Linear"),
        ({"config": {"optimizer": {"type": "SGD"}}}, "'optimizer', which the trainer's arguments set"),
        ({"config": {"pipeline": {"memory_budgt": 1}}}, "memory_budget"),
        ({"compute_loss": print}, "no compute_loss="),
    ],
)
def test_bad_arguments_of_pipelined(arguments, message):
    with pytest.raises(stagewise.ConfigError, match=message):
        stagewise.pipelined(**{"trainer_class": transformers.Trainer} | arguments)


class FailsOnOneRank(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        if dist.get_rank() == 1:
            raise ValueError("the callback is broken")


def train_with_a_broken_callback(folder, out):
    build(cases.classifier, folder, out, 2, more={"callbacks": [FailsOnOneRank()]}).train()


def test_a_failure_within_a_step_reaches_every_rank(folder, tmp_path):
    for ending in on_fresh_ranks(2, train_with_a_broken_callback, folder, tmp_path):
        assert ending.exit_code


SCRIPT = """
import pathlib, sys, torch
from support import trainers as cases
result = cases.run(cases.classifier, pathlib.Path(sys.argv[1]), pathlib.Path("out"), 2, {"use_cpu": False})
torch.save(result, f"{torch.distributed.get_rank()}.pt")
"""


def test_accelerate_launch(folder, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = "--multi_gpu", "--num_processes=2", f"--main_process_port={probe.getsockname()[1]}"
    variables = {
        "PYTHONPATH": str(Path(cases.__file__).parents[1]),
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "accelerate.commands.launch", *flags, "train.py", folder]
    job = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    check([torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], alone(run, cases.classifier, folder, tmp_path, 0))
