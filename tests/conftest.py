"""Settings for the whole suite: no network access, fast subprocess start-up, and the slowest files first."""

import compileall
import os
from pathlib import Path

# Set before any test imports huggingface_hub. Otherwise, importing peft makes bitsandbytes ask the Hub for kernels.
# The download tests turn it off for their own loopback server.
os.environ["HF_HUB_OFFLINE"] = "1"

TESTS = Path(__file__).parent
# Workers take whole files in this order, so that none starts a long file while the others are about to finish.
SLOWEST_FILES = [
    "integration/test_alexnet.py",
    "cli/finetune/test_finetune.py",
    "trainers/test_trainers.py",
    "huggingface/test_families.py",
    "cli/finetune/test_finetune_runs.py",
    "cli/test_plan_command.py",
    "integration/test_exactness.py",
    "huggingface/test_splitting.py",
    "checkpointer/test_damage.py",
    "gpu/test_gpu_training.py",
    "cli/test_cli.py",
    "compat/test_deepspeed_command.py",
    "integration/test_restarts.py",
    "engine/test_budget.py",
    "cli/test_verify.py",
    "cli/test_doctor.py",
    "integration/test_scaling_out.py",
]


def pytest_configure(config):
    # Where PYTHONDONTWRITEBYTECODE is set, every subprocess would otherwise compile the whole package again.
    if not hasattr(config, "workerinput"):
        for folder in (TESTS.parent / "src", TESTS / "support"):
            compileall.compile_dir(folder, quiet=2)
    config.option.loadscopereorder = False  # xdist would sort the files by their number of tests


def pytest_collection_modifyitems(items):
    order = {TESTS / name: position for position, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: order.get(item.path, len(order)))
