"""SmolLM2-135M-Instruct: the memory that loading takes on four stages, and a LoRA step against DeepSpeed's."""

import itertools
import statistics
import sys
import time

import peft
import torch
import torch.distributed as dist
import transformers
from harness import MIB, on_ranks, rise_during
from torch import nn

import stagewise

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, MICRO_BATCHES, ROUNDS = 128, 4, 9
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": MICRO_BATCHES,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}},
    "gradient_clipping": 0,
    "pipeline": {"activation_checkpoint_interval": 1, "use_reentrant": False},
}


def load():
    """The rise of the resident set, this rank's share, and the largest tensor."""
    stagewise.from_pretrained(NAME, 4, partition_method="auto")  # imports the code, and reads no weight
    models = []
    rise = rise_during(lambda: models.append(stagewise.from_pretrained(NAME, 4)))
    largest = max(entry.bytes for entry in models[0].pipeline_stage.parameter_index.parameters)
    return rise, sum(parameter.nbytes for parameter in models[0].parameters()), largest


class Wrapped(nn.Module):
    """The glue that DeepSpeed needs for this one family."""

    def __init__(self, block, rotary):
        super().__init__()
        self.block, self.rotary = block, rotary

    def forward(self, hidden):
        return self.block(hidden, position_embeddings=self.rotary(hidden, torch.arange(hidden.shape[1])[None]))


def deepspeed_engine(lora, parts):
    import deepspeed

    class SameCut(deepspeed.PipelineModule):
        def _partition_layers(self, method):
            self.parts, stage = parts, dist.get_rank()
            self._set_bounds(start=parts[stage], stop=parts[stage + 1])

    deepspeed.init_distributed(dist_backend="gloo")
    whole = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    peft.get_peft_model(whole, lora)
    inner = whole.model
    layers = [inner.embed_tokens, *(Wrapped(block, inner.rotary_emb) for block in inner.layers)]
    layers.append(nn.Sequential(inner.norm, whole.lm_head))
    model = SameCut(layers, 2, loss_fn=lambda logits, labels: whole.loss_function(logits, labels, logits.shape[-1]))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return deepspeed.initialize(model=model, model_parameters=trained, config=CONFIG)[0]


def step_seconds():
    lora, ids = peft.LoraConfig(r=8, target_modules="all-linear"), torch.arange(LENGTH)[None]
    ours = stagewise.initialize(model=stagewise.from_pretrained(NAME, 2, lora), config=CONFIG)[0]
    engines, times = [ours, deepspeed_engine(lora, ours.module.parts)], [[], []]
    for _ in range(ROUNDS + 1):
        for engine, own in zip(engines, times, strict=True):
            dist.barrier()
            start = time.perf_counter()
            engine.train_batch(itertools.repeat((ids, ids)))
            dist.barrier()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


if __name__ == "__main__":
    ranks = on_ranks(4, "memory", load)
    for stage, (rise, share, largest) in enumerate(ranks):
        print(f"stage {stage}: rose {rise / MIB:.0f} MiB; share {share / MIB:.0f}, largest tensor {largest / MIB:.0f}")
    ours, theirs = on_ranks(2, "time", step_seconds)[0]
    print(f"LoRA step: {ours:.2f} s, DeepSpeed {theirs:.2f} s ({theirs / ours:.2f}×)")
    sys.exit(ours > theirs or any(rise > share + largest for rise, share, largest in ranks))
