"""Train a model from `support.modules` through `split` and through a plain loop."""

import copy

import torch
from torch.utils._pytree import tree_map_only

import stagewise
from support.modules import MODELS
from support.plain import sgd
from support.training import own_share

MICRO_BATCHES, STEPS = 3, 2


def build(factory, count=MICRO_BATCHES * STEPS):
    """Return the model, its loss function and micro-batches, the same in every process."""
    torch.manual_seed(0)
    made = MODELS[factory]() if isinstance(factory, str) else factory()
    return made.model, made.compute_loss, [made.batch(index) for index in range(count)]


def train_plainly(model, compute_loss, batches, per_step=MICRO_BATCHES, device="cpu"):
    """Return each step's loss. It uses nothing of stagewise but the two fields of a `Mean`."""
    optimizer, losses = sgd(model.to(device).parameters()), []
    batches = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), copy.deepcopy(batches))
    for start in range(0, len(batches), per_step):
        total = count = 0.0
        for batch in batches[start : start + per_step]:
            loss = compute_loss(model, batch)
            part, weight = (loss, 1) if isinstance(loss, torch.Tensor) else (loss.total, loss.count)
            part.backward()
            total, count = total + part.item(), count + float(weight)
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= count
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total / count)
    return losses


def engine_of(model, compute_loss, example, stages, pipeline=None, module=None, config=None):
    module = dict(module or {})
    if shards := module.pop("shards", None):
        replicas = torch.distributed.get_world_size() // stages // shards
        module["topology"] = stagewise.PipeModelDataParallelTopology(stages, shards, replicas)
    split = stagewise.split(model, stages, example=example, compute_loss=compute_loss, **module)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "pipeline": pipeline or {},
    } | (config or {})
    return stagewise.initialize(model=split, config=config, optimizer=sgd)[0]


def trained(factory, stages, pipeline=None, module=None, config=None, replicas=1):
    """On a rank, train through the pipeline. Return the engine and each step's loss."""
    model, compute_loss, batches = build(factory, MICRO_BATCHES * STEPS * replicas)
    engine = engine_of(model, compute_loss, batches[0], stages, pipeline, module, config)
    data = own_share(engine, batches)
    return engine, [float(engine.train_batch(data)) for _ in range(STEPS)]


def compare(factory, stages, pipeline=None, module=None, config=None, replicas=1):
    """On a rank, fail unless the pipeline learns what the plain loop does. Return the plan and the share of weights."""
    engine, losses = trained(factory, stages, pipeline, module, config, replicas)
    if (found := engine.full_state_dict()) is not None:
        reference, compute_loss, batches = build(factory, MICRO_BATCHES * STEPS * replicas)
        start = copy.deepcopy(reference.state_dict())
        expected = train_plainly(reference, compute_loss, batches, MICRO_BATCHES * replicas, engine.device)
        state = reference.cpu().state_dict()
        assert any(not torch.equal(start[name], state[name]) for name in start), "the model learns nothing"
        torch.testing.assert_close(losses, expected, rtol=1e-5, atol=1e-6)
        torch.testing.assert_close(found, state, rtol=1e-4, atol=1e-5)
    held, whole = (sum(each.numel() for each in part.parameters()) for part in (engine.module, build(factory, 0)[0]))
    return engine.plan, held / whole
