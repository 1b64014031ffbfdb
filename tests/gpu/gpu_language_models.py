"""Tiny Hugging Face models, loaded from files as users load theirs, with padded rows and a plain loop."""

import peft
import torch
import torch.nn.functional as F
import transformers
from gpu_cases import assert_on_gpu
from support.plain import sgd

import stagewise

ROWS, VOCAB = 2, 32


def save_llama(folder, depth=4, vocabulary=VOCAB, tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": depth}
    config = transformers.LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=tied, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def load(folder, lora=False):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if lora else model


def padded_batches(count, longest=9):
    """Return micro-batches of different widths, the widest first, whose rows differ in length."""
    generator, batches = torch.Generator().manual_seed(1), []
    for index in range(count):
        width = longest - index % 3
        ids = torch.randint(VOCAB, (ROWS, width), generator=generator)
        mask = torch.arange(width) < torch.tensor([[width], [width - 1 - index % 4]])
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)})
    return batches


def engine_of(module, micro_batches, config=None):
    sizes = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": micro_batches}
    engine = stagewise.initialize(
        model=module, optimizer=sgd, config=sizes | {"gradient_clipping": 0} | (config or {})
    )[0]
    assert_on_gpu(engine)
    return engine


def plain_loss(model, batches):
    """Return the mean loss over all labelled tokens."""
    total = count = 0
    for batch in batches:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        labels = batch["labels"][:, 1:].flatten()
        total = total + F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels, reduction="sum")
        count = count + (labels != -100).sum()
    return total / count


def plain_stepper(model):
    """Return a function that trains on one step's micro-batches, which are on the GPU, and returns the loss."""
    model.reset_kernels()  # or `train()` would look for the hub's kernels for this GPU
    optimizer = sgd(model.cuda().train().parameters())

    def step(batches):
        loss = plain_loss(model, batches)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
