"""Trainers on tiny models, and the same runs with and without a pipeline."""

import copy
import os
from pathlib import Path

import datasets
import numpy as np
import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import trl
from safetensors.torch import load_file

import stagewise
from support.families import WORDS, make_tokenizer

ARGUMENTS = {
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.1,
    "optim": "sgd",
    "max_grad_norm": 0.5,
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
ADAM = {"optim": "adamw_torch", "adam_epsilon": 1e-2, "learning_rate": 0.02, "weight_decay": 0.1}
_TIMED = "runtime", "per_second", "preparation_time"


def save_models(folder, width=16, depth=3):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": depth, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "pad_token_id": 0, "initializer_range": 0.2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    models = {
        "llama": transformers.LlamaForCausalLM(
            transformers.LlamaConfig(tie_word_embeddings=True, eos_token_id=0, **sizes)
        ),
        "bert": transformers.BertForSequenceClassification(
            transformers.BertConfig(num_labels=3, **no_dropout, **sizes)
        ),
        "t5": transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **t5)
        ),
    }
    (tokenizer := make_tokenizer()).pad_token = "<end>"
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def words(index):
    return " ".join(WORDS[4 + (index * 3 + n * n) % 7] for n in range(1 + index * 5 % 7))


def rows(make, count=16):
    return datasets.Dataset.from_list([make(index) for index in range(count)])


def lora():
    torch.manual_seed(0)
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)


def classifier(wrap, folder, arguments, kind=transformers.Trainer, **more):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "bert")
    data = rows(lambda index: {"input_ids": tokenizer(words(index)).input_ids, "label": index % 3})
    defaults = {
        "model": transformers.AutoModelForSequenceClassification.from_pretrained(folder / "bert"),
        "train_dataset": data,
        "eval_dataset": data.select(range(7)),
        "compute_metrics": lambda result: {"margin": (result.predictions[:, 0] * result.label_ids).sum()},
    }
    return wrap(kind)(processing_class=tokenizer, args=transformers.TrainingArguments(**arguments), **defaults | more)


def sft(wrap, folder, arguments, adapter=False, **more):
    data = rows(lambda index: {"prompt": words(index), "completion": " " + words(index + 3)})
    given = {"train_dataset": data, "eval_dataset": data.select(range(5)), "peft_config": lora() if adapter else None}
    return wrap(trl.SFTTrainer)(model=str(folder / "llama"), args=trl.SFTConfig(**arguments), **given | more)


def dpo(wrap, folder, arguments, adapter=False):
    data = rows(lambda index: {"prompt": words(index), "chosen": " " + words(index + 1), "rejected": " cat"})
    given = {"train_dataset": data, "eval_dataset": data.select(range(4)), "peft_config": lora() if adapter else None}
    return wrap(trl.DPOTrainer)(model=str(folder / "llama"), args=trl.DPOConfig(**arguments), **given)


def kto(wrap, folder, arguments):
    data = rows(lambda index: {"prompt": words(index), "completion": " " + words(index + 1), "label": index % 3 > 0})
    return wrap(trl.KTOTrainer)(
        model=str(folder / "llama"), args=trl.KTOConfig(**arguments), train_dataset=data, peft_config=lora()
    )


def reward(wrap, folder, arguments):
    data = rows(lambda index: {"prompt": words(index), "chosen": " " + words(index + 1), "rejected": " cat"})
    return wrap(trl.RewardTrainer)(model=str(folder / "llama"), args=trl.RewardConfig(**arguments), train_dataset=data)


def translation(wrap, folder, arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "t5")
    data = rows(
        lambda index: {name: tokenizer(words(index + at)).input_ids for at, name in enumerate(("input_ids", "labels"))}
    )
    return wrap(transformers.Seq2SeqTrainer)(
        model=transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "t5"),
        args=transformers.Seq2SeqTrainingArguments(predict_with_generate=True, generation_max_length=6, **arguments),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        compute_metrics=lambda result: {"tokens": result.predictions.sum()},
    )


class Distiller(transformers.Trainer):
    """It has a teacher that is not frozen, changes the inputs in `training_step`, and keeps figures in many ways."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.teacher, self.gaps, self.calls = copy.deepcopy(self.model).eval(), [], 0
        self.counts, self.meter = np.zeros(3), torch.nn.Identity()
        self.meter.rows = 0
        self.teacher.classifier.weight.data.mul_(-2)

    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, {**inputs, "temperature": 2.0}, num_items_in_batch)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls += 1
        temperature = inputs.pop("temperature", 1.0)
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits
        outputs = model(**inputs)
        gap = F.mse_loss(outputs.logits / temperature, wanted)
        self.gaps.append(gap.detach())
        np.add.at(self.counts, outputs.logits.argmax(-1).tolist(), 1)
        self.meter.rows += len(wanted)
        if self.is_world_process_zero() and self.state.global_step == 1:
            self.log({"gap": gap.item()})
        return (outputs.loss + gap, outputs) if return_outputs else outputs.loss + gap

    def log(self, logs, start_time=None):
        if "loss" in logs:
            logs |= {
                "gaps": sum(self.gaps).item(),
                "calls": self.calls,
                "first": self.counts[0],
                "rows": self.meter.rows,
            }
            self.gaps = []
        super().log(logs, start_time)


def distillation(wrap, folder, arguments):
    return classifier(wrap, folder, arguments, Distiller)


def build(make, folder, out, stages, arguments=None, more=None, config=None, **split_arguments):
    """Return the trainer, without a pipeline if `stages` is 0."""
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    on_cpu = {"use_cpu": not torch.cuda.is_available(), "output_dir": str(out)}

    def wrap(kind):
        return stagewise.pipelined(kind, stages, config, **split_arguments) if stages else kind

    return make(wrap, folder, ARGUMENTS | on_cpu | (arguments or {}), **more or {})


def run(make, folder, out, stages, arguments=None, more=None, resume=None, config=None):
    """Return the log and the saved weights."""
    trainer = build(make, folder, out, stages, arguments, more, config)
    if torch.cuda.is_available() and not stages:
        trainer.model.reset_kernels()  # which would be downloaded
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.save_model(str(out / "final"))
    if dist.is_initialized():
        dist.barrier()
    return figures(trainer.state.log_history), weights_in(out / "final")


def figures(history):
    return [{key: float(value) for key, value in entry.items() if not key.endswith(_TIMED)} for entry in history]


def weights_in(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}
