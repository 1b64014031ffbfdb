"""Models with an ordinary `forward`, for `split`. Each factory returns a `Model`.

`batch(n)` has other shapes for each `n`, and some values of `n` take other paths than `batch(0)`, the example.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise

WIDTH, VOCAB = 8, 50
HAND_WRITTEN, LIBRARY = {}, {}


class Model(NamedTuple):
    model: nn.Module
    compute_loss: Callable
    batch: Callable


def hand_written(factory):
    HAND_WRITTEN[factory.__name__] = factory
    return factory


def from_library(factory):
    LIBRARY[factory.__name__] = factory
    return factory


def vectors(n):
    return torch.randn(3 + n % 3, WIDTH), torch.randn(3 + n % 3, WIDTH)


def tokens(n):
    ids = torch.randint(5, VOCAB - 1, (2 + n % 2, 6 + n % 3))
    mask = torch.ones_like(ids)
    mask[0, ids.shape[1] - n % 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def regression(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up, self.down, self.dropout = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(x))))


class Net(nn.Module):
    """A stem, blocks and a head, connected by `body(self, x)`."""

    def __init__(self, body=None, block=Block, depth=4):
        super().__init__()
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(block() for _ in range(depth))
        self.head, self.body = nn.Linear(WIDTH, WIDTH), body or Net.in_order

    def in_order(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.body(self, self.stem(x)))


@hand_written
def plain():
    return Model(Net(), regression, vectors)


@hand_written
def gpt():
    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"tokens": nn.Embedding(VOCAB, WIDTH), "places": nn.Embedding(16, WIDTH)})
            self.blocks = nn.ModuleList(Block() for _ in range(4))
            self.scales, self.head = nn.Parameter(torch.rand(4)), nn.Linear(WIDTH, VOCAB, bias=False)
            self.head.weight = self.parts.tokens.weight

        def forward(self, ids):
            x = first = self.parts.tokens(ids) + self.parts.places(torch.arange(ids.size(1), device=ids.device))
            for scale, block in enumerate(self.blocks):
                x = block(x) + self.scales[scale] * first
                if x.abs().max() > 4:
                    x = x / 2
            return self.head(x)

    def compute_loss(model, batch):
        logits, labels = model(batch["input_ids"]).flatten(0, 1), batch.pop("labels").flatten()
        return stagewise.Mean(F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum())

    return Model(GPT(), compute_loss, tokens)


@hand_written
def u_net():
    class Up(nn.Conv2d):
        def forward(self, x, skips):
            return super().forward(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            down = (nn.Sequential(nn.Conv2d(c, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)) for c in (3, 4))
            self.down, self.up = nn.ModuleList(down), nn.ModuleList(Up(8, c, 3, padding=1) for c in (4, 3))

        def forward(self, x):
            skips = []
            for block in self.down:
                skips.append(block(x))
                x = F.max_pool2d(skips[-1], 2)
            for block in self.up:
                x = block(x, skips)
            return x

    return Model(UNet(), lambda model, x: F.mse_loss(model(x), x), lambda n: torch.randn(2 + n % 3, 3, 8, 8))


@hand_written
def without_a_list():
    class Plain(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first, self.rnn = nn.Linear(WIDTH, WIDTH), Block(), nn.LSTM(WIDTH, WIDTH)
            self.third = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

        def forward(self, x):
            y, (hidden, _) = self.rnn(self.first(x))
            return self.last(self.third(y).relu_() + hidden)

    return Model(Plain(), regression, vectors)


@hand_written
def nested_lists():
    def body(net, x):
        for first, second in net.blocks:
            x = first(x) + second.forward(x)
        return x

    return Model(Net(body, lambda: nn.ModuleList([Block(), Block()]), 2), regression, vectors)


@hand_written
def siamese():
    def compute_loss(model, batch):
        return -F.cosine_similarity(model(batch[0]), model(batch[1])).mean()

    return Model(Net(), compute_loss, vectors)


@hand_written
def own_teacher():
    """A stage that stops in the first pass never reaches the lines that switch the model back."""

    class Scaled(Block):
        def forward(self, x):
            return super().forward(x) * (1.0 if self.training else 0.5)

    def compute_loss(model, batch):
        model.eval().requires_grad_(False)
        target = model(batch[1])
        model.train().requires_grad_(True)
        return F.mse_loss(model(batch[0]), target)

    return Model(Net(block=Scaled), compute_loss, vectors)


@hand_written
def two_settings():
    """Recomputation must see the attribute as each pass did."""

    class Scaled(Block):
        scale = 1.0

        def forward(self, x):
            return x + self.down(torch.tanh(self.scale * self.up(x)))

    def compute_loss(model, batch):
        outputs = []
        for scale in (0.5, 2.0):
            for block in model.blocks:
                block.scale = scale
            outputs.append(model(batch[0]))
        return F.mse_loss(outputs[0] * outputs[1], batch[1])

    return Model(Net(block=Scaled), compute_loss, vectors)


@hand_written
def distillation():
    def compute_loss(models, batch):
        with torch.inference_mode():
            target = models["teacher"](batch[0])
        return F.mse_loss(models["student"](batch[0]), target.clone())

    return Model(nn.ModuleDict({"student": Net(depth=2), "teacher": Net(depth=3).eval()}), compute_loss, vectors)


@hand_written
def late_branch():
    """Only the last stage finds out that it needs an early activation, which the example never used."""

    def body(net, x):
        states = [x]
        for block in net.blocks:
            states.append(block(states[-1]))
        return states[-1] + states[1] * x if len(x) > 3 and states[-1].abs().sum() > 0 else states[-1]

    return Model(Net(body), regression, vectors)


@hand_written
def skipped_and_repeated():
    def body(net, x):
        for number, block in enumerate(net.blocks):
            for _ in range((number + len(x)) % 3):
                x = block(x)
        return x

    return Model(Net(body, depth=5), regression, vectors)


@hand_written
def early_exit():
    def compute_loss(net, batch):
        x = net.stem(batch[0])
        for number, block in enumerate(net.blocks):
            x = block(x)
            if len(x) == 4 + number:
                return F.mse_loss(x, batch[1])
        return F.mse_loss(net.head(x), batch[1])

    return Model(Net(), compute_loss, vectors)


@hand_written
def tower_not_in_the_example():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.vision, self.text = Net(depth=2), Net(depth=3)

        def forward(self, text, image=None):
            return self.text(text if image is None else text + self.vision(image))

    def batch(n):
        return dict(zip(("text", "image")[: 1 + n % 2], vectors(n), strict=False))

    return Model(Towers(), lambda model, batch: model(**batch).square().mean(), batch)


@hand_written
def losses_in_a_list():
    losses = []

    class Penalized(Block):
        def forward(self, x):
            losses.append(self.up(x).square().mean())
            return super().forward(x)

    def compute_loss(model, batch):
        loss = regression(model, batch) + sum(losses)
        losses.clear()
        return loss

    return Model(Net(block=Penalized), compute_loss, vectors)


@hand_written
def losses_in_attributes():
    """In the example, no block has one."""

    class Penalized(Block):
        penalty = 0.0

        def forward(self, x):
            if len(x) == 4:
                self.penalty = self.up(x).square().mean()
            return super().forward(x)

    def compute_loss(model, batch):
        for block in model.blocks:
            block.penalty = 0.0
        return regression(model, batch) + sum(block.penalty for block in model.blocks)

    return Model(Net(block=Penalized), compute_loss, vectors)


@hand_written
def features_from_hooks():
    def compute_loss(model, batch):
        features = []
        handles = [block.up.register_forward_hook(lambda *call: features.append(call[2])) for block in model.blocks]
        loss = regression(model, batch)
        for handle in handles:
            handle.remove()
        return loss + torch.stack(features).square().mean()

    return Model(Net(), compute_loss, vectors)


@hand_written
def state_in_an_object():
    @dataclasses.dataclass
    class Shared:
        keys: torch.Tensor = None

    shared = Shared()

    class Reader(Block):
        def forward(self, x, is_first):
            if is_first:
                shared.keys = self.up(x).tanh()
            return {"x": x + self.down(self.up(x) * shared.keys)}

    def body(net, x):
        for number, block in enumerate(net.blocks):
            x = block(x, is_first=number == 0)["x"]
        return x

    return Model(Net(body, Reader), regression, vectors)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_view):
        return x.view_as(x) if is_view else x

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient, None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


@hand_written
def autograd_functions():
    def compute_loss(net, batch):
        x = net.stem(batch[0])
        x.register_hook(lambda gradient: 2 * gradient)
        early = _Reverse.apply(x, True)
        for number, block in enumerate(net.blocks):
            x = block(_Reverse.apply(x, number % 2 == 0))
        return F.mse_loss(_Head.apply(x + early, net.head.weight), batch[1])

    return Model(Net(), compute_loss, vectors)


@hand_written
def own_checkpoints():
    def compute_loss(net, batch):
        x = net.stem(batch[0])
        for block in net.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return checkpoint(lambda x: F.mse_loss(net.head(x), batch[1]), x, use_reentrant=False)

    return Model(Net(), compute_loss, vectors)


@hand_written
def writes_in_place():
    def body(net, x):
        total, columns = torch.zeros(x.shape, device=x.device), torch.ones(len(x), WIDTH, device=x.device)
        for number, block in enumerate(net.blocks):
            x = block(x)
            total += x
            columns[:, number].copy_(x[:, 0])
            columns[:, -1] += x[:, 1]
        return (total * columns).unsqueeze_(0)[0]

    return Model(Net(body), regression, vectors)


@hand_written
def caches_and_buffers():
    @functools.cache
    def table(rows, device):
        values = torch.zeros(rows, WIDTH, device=device)
        values[:, ::2] = torch.arange(rows, device=device)[:, None].sin()
        return values

    def body(net, x):
        if net.cache is None or len(net.cache) < len(x):
            net.cache = torch.arange(len(x), device=x.device)[:, None] * net.frequencies
        net.mean = 0.9 * net.mean + 0.1 * x.detach().mean(0)
        x = net.norm(x - net.mean)
        for block in net.blocks:
            x = block(x + table(len(x), x.device) + net.cache[: len(x)].cos())
        return x

    net = Net(body)
    net.cache, net.norm = None, nn.BatchNorm1d(WIDTH)
    net.register_buffer("mean", torch.zeros(WIDTH))
    net.register_buffer("frequencies", torch.rand(WIDTH), persistent=False)
    return Model(net, regression, vectors)


@hand_written
def state_outside_the_model():
    """As in DINO, the criterion has a running mean. The losses go to a store that is emptied by replacing its list."""

    class Store:
        def __init__(self):
            self.losses = []

        def add(self, loss):
            self.losses.append(loss)

        def take(self):
            losses, self.losses = self.losses, []
            return sum(losses)

    class Penalized(Block):
        def forward(self, x):
            if len(x) != 3:
                store.add(self.up(x).square().mean())
            return super().forward(x)

    store, center, calls = Store(), torch.zeros(WIDTH), 0

    def compute_loss(model, batch):
        nonlocal calls
        calls += 1
        output = model(batch[0])
        center.lerp_(output.detach().mean(0), 0.5)
        return F.mse_loss(output - center, batch[1]) * calls / 6 + store.take()

    return Model(Net(block=Penalized), compute_loss, vectors)


@hand_written
def module_for_each_task():
    def compute_loss(net, batch):
        x, y, task = batch
        return F.mse_loss(net.heads[task](net(net.stems[task](x))), y)

    net = Net()
    net.heads, net.stems = (nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)) for _ in range(2))
    return Model(net, compute_loss, lambda n: (*vectors(n), (n + 1) % 3))


@hand_written
def graph_network():
    class Convolution(Block):
        def forward(self, x, adjacency):
            return super().forward(torch.sparse.mm(adjacency, x))

    def compute_loss(net, batch):
        x, y, adjacency = batch
        for block in net.blocks:
            x = block(x, adjacency)
        return F.mse_loss(net.head(net.stem(x)), y)

    def batch(n):
        return *vectors(n), (0.3 * torch.ones(3 + n % 3, 3 + n % 3).triu()).to_sparse()

    return Model(Net(block=Convolution), compute_loss, batch)


@hand_written
def small_shared_module():
    def body(net, x):
        for block in net.blocks:
            x = block(x) + net.shared(x) + net.blocks[0].down.bias
        return x

    net = Net(body)
    net.shared = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return Model(net, regression, vectors)


@hand_written
def torch_transformer():
    def compute_loss(model, batch):
        mask = model.generate_square_subsequent_mask(batch[1].shape[1], batch[1].device)
        return (model(*batch, tgt_mask=mask) - batch[1]).square().mean()

    def batch(n):
        return torch.randn(2, 5 + n % 3, WIDTH), torch.randn(2, 3 + n % 3, WIDTH)

    return Model(nn.Transformer(WIDTH, 2, 2, 2, 16, 0.0, batch_first=True), compute_loss, batch)


_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
_TEXT, _VISION = _SIZES | {"vocab_size": VOCAB}, _SIZES | {"image_size": 8, "patch_size": 4}


def own_loss(model, batch):
    return model(**batch).loss


@from_library
def llama():
    import transformers

    return Model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT)), own_loss, tokens)


@from_library
def mixtral():
    import transformers

    config = transformers.MixtralConfig(**_TEXT, num_key_value_heads=1, num_local_experts=4, output_router_logits=True)
    return Model(transformers.MixtralForCausalLM(config), own_loss, tokens)


@from_library
def t5():
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return Model(transformers.T5ForConditionalGeneration(config), own_loss, tokens)


@from_library
def llava():
    import transformers

    def batch(n):
        found = tokens(n)
        if n % 3 != 1:
            found["input_ids"][:, :4] = VOCAB - 1
            found["pixel_values"] = torch.randn(len(found["input_ids"]), 3, 8, 8)
        return found

    vision, text = transformers.CLIPVisionConfig(**_VISION), transformers.LlamaConfig(**_TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=VOCAB - 1)
    return Model(transformers.LlavaForConditionalGeneration(config), own_loss, batch)


@from_library
def preference_loss():
    import peft

    def compute_loss(model, batch):
        def score():
            logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            return logits[:, :-1].log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None]).sum((1, 2))

        policy = score()
        with torch.no_grad(), model.disable_adapter():
            margin = score()
        return -F.logsigmoid((policy - margin)[:2].diff()).mean()

    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear")
    return Model(peft.get_peft_model(llama().model, config), compute_loss, tokens)


@from_library
def continued_from_a_cache():
    def compute_loss(model, batch):
        cache = model(batch["input_ids"][:, :3]).past_key_values
        return model(batch["input_ids"][:, 3:], past_key_values=cache, labels=batch["input_ids"][:, 3:]).loss

    return Model(llama().model, compute_loss, tokens)


@from_library
def diffusion_u_net():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(4, 8),
        norm_num_groups=2,
        layers_per_block=1,
        cross_attention_dim=4,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )

    def batch(n):
        return torch.randn(2, 4, 4, 4), torch.tensor([3, 500]), torch.randn(2, 3 + n % 3, 4)

    return Model(model, lambda model, batch: F.mse_loss(model(*batch).sample, batch[0]), batch)


MODELS = HAND_WRITTEN | LIBRARY
