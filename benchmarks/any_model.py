"""A Llama of 32 blocks on two stages: the general splitter and the causal-LM one, against a hand-written layer list."""

import functools
import itertools
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from harness import MIB, on_ranks, resident_bytes, rise_during
from torch import nn

import stagewise
from stagewise.runtime.context import ChunkContext

DEPTH, VOCABULARY, LENGTH, MICRO_BATCHES, ROUNDS = 32, 8192, 128, 4, 30
TIMED_WIDTH, LOADED_WIDTH, REPLAYED_DEPTH = 256, 512, 128
MOST_TIME, MOST_BYTES = 1.03, 1.1
WAYS = "layer list", "causal LM", "general"
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": MICRO_BATCHES,
    "optimizer": {"type": "SGD", "params": {"lr": 1e-3}},
    "pipeline": {"schedule": "1f1b"},
}
IDS = torch.arange(LENGTH)[None]
BATCH = {"input_ids": IDS, "labels": IDS}


def llama(width, depth):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": width // 64}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **sizes)
    )


def compute_loss(model, batch):
    return model(**batch).loss


class Block(nn.Module):
    def __init__(self, block, rotary_tables):
        super().__init__()
        self.block, self.rotary_tables = block, rotary_tables

    def forward(self, hidden):
        return self.block(hidden, position_embeddings=self.rotary_tables)


def layer_list(folder):
    """The least work that a port can do: it computes the rotary tables once, and makes no mask."""
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for parameter in whole.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, as in the other two
    inner = whole.model
    tables = inner.rotary_emb(torch.zeros(()), IDS)
    layers = [inner.embed_tokens, *(Block(block, tables) for block in inner.layers)]
    layers.append(nn.Sequential(inner.norm, whole.lm_head))
    loss_fn = functools.partial(whole.loss_function, vocab_size=VOCABULARY)
    return stagewise.PipelineModule(layers, 2, loss_fn=loss_fn, partition_method="uniform")


def load(way, folder, partition_method="uniform"):
    if way == "layer list":
        return layer_list(folder)
    general = {"compute_loss": compute_loss, "example": BATCH} if way == "general" else {}
    return stagewise.from_pretrained(folder, 2, partition_method=partition_method, **general)


def race(folder):
    """Each way's step times, and the bytes that this rank sends in a step."""
    engines = {way: stagewise.initialize(model=load(way, folder), config=CONFIG)[0] for way in WAYS}
    assert len({tuple(engine.module.parts) for engine in engines.values()}) == 1

    def step(way):
        return engines[way].train_batch(itertools.repeat((IDS, IDS) if way == "layer list" else BATCH))

    sent, times = {}, {way: [] for way in WAYS}
    for way in WAYS:
        step(way)
        with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
            step(way)
        sent[way] = sum(call.args[0].nbytes for call in isend.call_args_list)
    for order in itertools.islice(itertools.cycle(itertools.permutations(WAYS)), ROUNDS):
        losses = []
        for way in order:
            dist.barrier()
            start = time.perf_counter()
            losses.append(step(way))
            dist.barrier()
            times[way].append(time.perf_counter() - start)
        torch.testing.assert_close(losses, losses[:1] * len(WAYS))
    return times, sent


def memory(way, folder):
    """The rise of the resident set after loading and at its peak, this rank's share, and the largest tensor."""
    # The first call imports the code and starts the libraries' threads and buffers. It reads no weight.
    models = [load(way, folder, "auto")]
    floor = resident_bytes()
    peak = rise_during(lambda: models.append(load(way, folder)))
    largest = max(entry.bytes for entry in models[1].pipeline_stage.parameter_index.parameters)
    return resident_bytes() - floor, peak, sum(parameter.nbytes for parameter in models[1].parameters()), largest


def replay_seconds(replayed):
    """The time from the start of this stage's forward pass to its first own layer, after `replayed` blocks."""
    arguments = {"example": BATCH, "compute_loss": compute_loss, "partition_method": [replayed + 1]}
    engine = stagewise.initialize(model=stagewise.split(llama(64, REPLAYED_DEPTH), 2, **arguments), config=CONFIG)[0]
    run, times = ChunkContext.run, []

    def timed(context, *args):
        start = time.perf_counter()
        context.on_start = lambda: times.append(time.perf_counter() - start)
        return run(context, *args)

    engine.train_batch(itertools.repeat(BATCH))
    with mock.patch.object(ChunkContext, "run", timed):
        for _ in range(5):
            engine.train_batch(itertools.repeat(BATCH))
    return statistics.median(times)


def report_speed():
    with tempfile.TemporaryDirectory() as folder:
        llama(TIMED_WIDTH, DEPTH).save_pretrained(folder)
        ranks = on_ranks(2, "time", race, folder)
    times, sent, is_met = ranks[0][0], {way: sum(own[way] for _, own in ranks) for way in WAYS}, True
    for way in WAYS:
        # Ratios within a round, since the machine's speed drifts.
        ratios = [own / listed for own, listed in zip(times[way], times["layer list"], strict=True)]
        (low, ratio, high), share = statistics.quantiles(ratios), sent[way] / sent["layer list"]
        print(
            f"{way:>10}: step {statistics.median(times[way]):.3f} s, {ratio:.3f}× (quartiles {low:.3f} to {high:.3f}); "
            f"sent {sent[way]:,} bytes, {share:.3f}×"
        )
        is_met &= ratio <= MOST_TIME and share <= MOST_BYTES
    return is_met


def report_memory():
    is_met = True
    with tempfile.TemporaryDirectory() as folder:
        llama(LOADED_WIDTH, DEPTH).save_pretrained(folder)
        for way in WAYS[1:]:  # every rank builds the whole layer list
            for stage, sizes in enumerate(on_ranks(2, "memory", memory, way, folder)):
                after, peak, share, largest = (size / MIB for size in sizes)
                print(
                    f"{way:>10}, stage {stage}: {after:.1f} MiB after loading, peak {peak:.1f}; "
                    f"share {share:.1f}, largest tensor {largest:.1f}"
                )
                is_met &= after <= share + largest
    return is_met


def report_replay():
    for replayed in (REPLAYED_DEPTH // 2, REPLAYED_DEPTH - 1):
        seconds = on_ranks(2, "time", replay_seconds, replayed)[1]
        print(f"replay of {replayed} of {REPLAYED_DEPTH} blocks: {1000 * seconds:.1f} ms for each micro-batch")
    return True


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    parts = {"speed": report_speed, "memory": report_memory, "replay": report_replay}
    missed = [name for name in sys.argv[1:] or parts if not parts[name]()]
    sys.exit(f"Missed the target for: {', '.join(missed)}" if missed else 0)
