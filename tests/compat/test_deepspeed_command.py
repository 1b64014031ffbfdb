"""`stagewise deepspeed`: its flags, its hostfiles, and the names that scripts find behind `import deepspeed`."""

import base64
import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest
from support.commands import stagewise

from stagewise import ConfigError
from stagewise.cli import main
from stagewise.compat import hosts

SURFACE = """
import argparse, base64, json, os, sys, warnings, pytest, torch, deepspeed
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.comm.comm import get_rank
from deepspeed.launcher.runner import main
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.lr_schedules import WarmupLR
from deepspeed.runtime.pipe.engine import PipelineEngine, PipelineError
from deepspeed.runtime.pipe.module import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.pipe.topology import PipeDataParallelTopology, PipelineParallelGrid, ProcessTopology
from deepspeed.runtime.utils import set_random_seed
from deepspeed.utils.logging import logger

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()
deepspeed.init_distributed(get_accelerator().communication_backend_name(), auto_mpi_discovery=False,
                           distributed_port=1, verbose=False)  # the launcher's port wins
rank = get_rank()
assert (args.local_rank, args.deepspeed, comm.get_world_size(comm.get_world_group())) == (rank, True, 2)
assert [os.environ[name] for name in ("LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")] == ["2", "0", "1"]
value = torch.tensor([rank + 1.0], device=get_accelerator().current_device_name())
comm.all_reduce(value, op=comm.ReduceOp.MAX, group=comm.new_group([0, 1]))
comm.send(value * 3, 1) if rank == 0 else comm.recv(value, 0)
comm.broadcast(value, 1)
comm.barrier()
assert value.item() == 6

class Model(PipelineModule):
    def __init__(self):
        tied = TiedLayerSpec("both", torch.nn.Linear, 4, 4)
        super().__init__([tied, LayerSpec(torch.nn.Tanh), tied], topology=PipeDataParallelTopology(2, 1),
                         loss_fn=torch.nn.MSELoss(), partition_method="UNIFORM", activation_checkpoint_interval=1,
                         activation_checkpoint_func=deepspeed.checkpointing.checkpoint)
        self.own = "mine"

set_random_seed(1)
deepspeed.checkpointing.configure(None, partition_activations=True)
model = Model()
assert (model.parts, model.stage_id, model.num_stages, list(model.tied_modules)) == ([0, 2, 3], rank, 2, ["both"])
assert len(model.forward_funcs) == 2 - rank and isinstance(model.topology(), ProcessTopology)
engine, optimizer, loader, scheduler = deepspeed.initialize(args, model)
assert isinstance(engine, PipelineEngine) and optimizer is loader is scheduler is None
engine.optimizer = FusedAdam(model.parameters(), lr=0.1)
engine.lr_scheduler = WarmupLR(engine.optimizer, 0, 0.1, 2, warmup_type="linear")
engine.communication_data_type = torch.float32
engine.set_dataiterator(deepspeed.utils.RepeatingLoader([torch.ones(2, 4)]))
engine.set_batch_fn(lambda item: (item, -item))
engine.set_has_attention_mask(False), engine.reset_activation_shape(), deepspeed.checkpointing.reset()
losses = [engine.train_batch() for _ in range(3)]
assert losses[0] == losses[1] == losses[2] > engine.eval_batch(engine.data_iterator) and engine.get_lr() == [0.1]
engine.set_train_batch_size(6)
engine.train_batch()
assert (engine.global_steps, engine.global_samples, engine.gradient_accumulation_steps()) == (4, 18, 3)
assert (engine.train_batch_size(), engine.train_micro_batch_size_per_gpu(), engine.own) == (6, 2, "mine")
assert (engine.is_first_stage(), engine.is_last_stage()) == (rank == 0, rank == 1)
assert (engine.is_pipe_parallel, engine.is_data_parallel, engine.module) == (True, False, model)
grid = engine.grid
assert isinstance(grid, PipelineParallelGrid) and (grid.pp_group, grid.dp_group) == ([0, 1], [rank])
assert (grid.get_stage_id(), grid.stage_to_global(1)) == (rank, 1)
for axis, size in {"pipe": 2, "data": 1, "slice": 1, "model": 2}.items():
    place, count, group = (getattr(grid, f"get_{axis}_parallel_{what}")() for what in ("rank", "world_size", "group"))
    assert (place, count, group.size()) == (rank % size, size, size)
for method in (engine, engine.backward, engine.step):
    pytest.raises(PipelineError, method)

for line in ("deepspeed.zero.Init()", "deepspeed.init_inference()", "deepspeed.moe.layer.MoE(4)", "engine.timers"):
    with pytest.raises((ValueError, AttributeError), match="stagewise does not offer"):
        exec(line)
with pytest.raises(ValueError, match="stagewise.split"):
    deepspeed.initialize(args, torch.nn.Linear(1, 1))
for arguments in ({"mpu": object()}, {"mesh_param": (1, 2)}):
    pytest.raises(ValueError, deepspeed.initialize, args, Model(), **arguments).match(next(iter(arguments)))
pytest.raises(Exception, engine.load_checkpoint, ".", custom_load_fn=print).match("takes no custom_load_fn")

seeds = []
kinds = torch.nn.Embedding, torch.nn.Linear
ends = [TiedLayerSpec("ends", kind, 4, 4, tied_weight_attr=["weight"]) for kind in kinds]
model = PipelineModule(ends, 2, loss_fn=lambda out, _: out.float().sum(), partition_method="uniform",
                       dynamic_shape=True, seed_layers=True, base_seed=7, seed_fn=seeds.append)
scaling = {"enabled": True, "initial_scale_power": 2, "consecutive_hysteresis": True}
config = {"train_batch_size": 2, "optimizer": {"type": "Adam"}, "fp16": scaling, "steps_per_print": 10}
config |= {"pipeline": {"pipe_partitioned": True, "grad_partitioned": True}, "gradient_predivide_factor": 2}
config |= dict.fromkeys(["dump_state", "prescale_gradients", "zero_allow_untested_optimizer"], True)
config |= dict.fromkeys(["flops_profiler", "comms_logger", "activation_checkpointing"], {})
warnings.filterwarnings("error", ".*key")
engine, *_ = deepspeed.initialize(model=model, config_params=config, dist_init_required=False, training_data=[1, 2],
                                  collate_fn=lambda rows: (torch.tensor(rows), torch.zeros(2)))
engine.train_batch()
weights = engine.full_state_dict()
assert 7 + rank in seeds and engine.loss_scale == 4 and (rank or weights["0.weight"].equal(weights["1.weight"]))
assert (engine.zero_optimization_stage(), engine.bfloat16_enabled(), engine.fp16_enabled()) == (0, False, True)
assert engine.get_pipeline_parallel_rank() == rank
assert (model.partitions(), model.num_pipeline_stages()) == ([0, 1, 2], 2)
engine.set_dataloader([])
pytest.raises(StopIteration, next, engine.data_iterator)
logger.info("rank %d is done", rank)
"""
RECORD = """
import json, os, sys, deepspeed
names = ("WORLD_SIZE", "LOCAL_SIZE", "CROSS_RANK", "MINE")
with open(os.environ["RANK"] + ".json", "w") as file:
    json.dump([sys.argv[1:], *map(os.environ.get, names)], file)
"""


def test_the_public_surface(tmp_path):
    (tmp_path / "train.py").write_text(SURFACE)
    config = {"train_batch_size": 4, "gradient_accumulation_steps": 2, "csv_monitor": {"enabled": True}}
    config = base64.urlsafe_b64encode(json.dumps(config).encode()).decode()
    line = "deepspeed", "--num_gpus", 2, "train.py", "--deepspeed", "--deepspeed_config", config
    code, out, err = stagewise(tmp_path, *line)
    assert code == 0, err
    assert out.count("is done") == 2
    rows = (tmp_path / "DeepSpeedJobName" / "Train_Samples_lr.csv").read_text().split()
    assert rows == ["step,lr", "4,0.0", "8,0.05", "12,0.1", "18,0.1"]
    assert len(list((tmp_path / "DeepSpeedJobName").glob("Train_Samples_*_loss.csv"))) == 2


def test_other_processes_have_no_such_module():
    assert subprocess.run([sys.executable, "-c", "import stagewise, deepspeed"], capture_output=True).returncode == (
        importlib.util.find_spec("deepspeed") is None
    )


def test_two_hosts_over_ssh(tmp_path):
    """The fake ssh runs its command here, in a shell that has none of this one's variables."""
    (tmp_path / "ssh").write_text(f'#!/bin/sh\necho "$1" >> {tmp_path}/hosts.log\ncd /\nexec env -i sh -c "$2"\n')
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "hostfile").write_text("one slots=2\ntwo slots=2\nthree slots=4\n")
    (tmp_path / ".deepspeed_env").write_text("# mine\nexport MINE='a $b; c'\n")
    (tmp_path / "record.py").write_text(RECORD)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"
    line = "deepspeed", "-H", "hostfile", "-e", "one:0@three", *place, "record.py", "it's $HOME"
    code, _, err = stagewise(tmp_path, *line, PATH=f"{tmp_path}:{os.environ['PATH']}", GLOO_SOCKET_IFNAME="lo")
    assert code == 0, err
    assert sorted((tmp_path / "hosts.log").read_text().split()) == ["one", "two"]
    for rank, (local, size, node) in enumerate([(0, "1", "0"), (0, "2", "1"), (1, "2", "1")]):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == [[f"--local_rank={local}", "it's $HOME"], "3", size, node, "a $b; c"]


@pytest.mark.parametrize("line", [["--module", "record"], ["--no_python", sys.executable, "record.py"]])
def test_modules_and_programs(tmp_path, line):
    (tmp_path / "record.py").write_text(RECORD)
    assert stagewise(tmp_path, "deepspeed", "--no_local_rank", "--include=localhost:3", *line, "a")[0] == 0
    assert json.loads((tmp_path / "0.json").read_text())[:2] == [["a"], "1"]


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb slots=1",
        b"\xef\xbb\xbf# mine\r\n\r\n a\tSlots = 2  # two\r\nb slots=1 max_slots=4\r\n",
        "a slots=2\r\nb slots=1\r\n".encode("utf-16"),
    ],
)
def test_hostfiles_as_people_save_them(tmp_path, data):
    (tmp_path / "hostfile").write_bytes(data)
    assert hosts.read_hostfile(tmp_path / "hostfile") == {"a": [0, 1], "b": [0]}


@pytest.mark.parametrize(
    ("text", "problem"),
    [("a slots=1\nb", "line 2"), ("a slots=1\nA slots=1", "twice"), ("-oX slots=1", "HOST"), ("#", "no host")],
)
def test_bad_hostfiles(tmp_path, text, problem):
    (tmp_path / "hostfile").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        hosts.read_hostfile(tmp_path / "hostfile")


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--num_gpus=2 --include=a", "only one of"),
        ("--include=c", "the hosts are 'a', 'b'"),
        ("--include=a:2", "slot '2'"),
        ("--exclude=a@b", "no slot"),
        ("--num_nodes=3", "as many hosts"),
        ("--no_ssh", "--node_rank"),
        ("--launcher=slurm", "pdsh"),
    ],
)
def test_bad_flags(tmp_path, capsys, flags, problem):
    (tmp_path / "hostfile").write_text("a slots=2\nb slots=1")
    assert main(["deepspeed", f"--hostfile={tmp_path / 'hostfile'}", *flags.split(), __file__]) == 2
    assert problem in capsys.readouterr().err
