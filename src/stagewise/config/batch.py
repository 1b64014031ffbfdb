"""Resolve DeepSpeed's three batch keys. Any two determine the third, and one size alone means one micro-batch."""

from stagewise.config.section import Section
from stagewise.config.settings import Batch
from stagewise.errors import ConfigError

TOTAL = "train_batch_size"
SIZE = "train_micro_batch_size_per_gpu"
COUNT = "gradient_accumulation_steps"
BATCH_KEYS = (TOTAL, SIZE, COUNT)


def _read_auto(config: Section, replicas: int) -> Batch:
    total, count = (config.integer(key, None, minimum=1) for key in (TOTAL, COUNT))
    if total is None:
        raise ConfigError(f"'{SIZE}' is \"auto\", which needs '{TOTAL}': the number of rows in a step.")
    if total % replicas or total < (count or 1) * replicas:
        least = f", and at least {count} rows for each, since '{COUNT}' is {count}" if count else ""
        raise ConfigError(f"'{TOTAL}' is {total}, but must be a multiple of the {replicas} replicas{least}.")
    return Batch(total, 1, total // replicas, True, count)


def read_batch(config: Section, replicas: int) -> Batch:
    if isinstance(word := config.values.get(SIZE), str) and word.strip().lower() == "auto":
        return _read_auto(config, replicas)
    total, size, count = (config.integer(key, None, minimum=1) for key in BATCH_KEYS)
    if total is None:
        if size is None:
            raise ConfigError(f"The config gives no batch size. Set '{TOTAL}', '{SIZE}' or both.")
        count = count or 1
        return Batch(size * count * replicas, size, count)

    known = (size or 1) * (count or 1) * replicas
    factors = [f"'{key}' {value}" for key, value in ((SIZE, size), (COUNT, count)) if value]
    factors.append(f"{replicas} data-parallel replica{'s' if replicas > 1 else ''}")
    product = f"{' × '.join(factors)} = {known}"
    if size and count and total != known:
        raise ConfigError(f"'{TOTAL}' is {total}, but {product}. Set it to {known}, or drop one of the three keys.")
    if total % known:
        below = total - total % known
        sizes = f"{below} or {below + known}" if below else known
        raise ConfigError(f"'{TOTAL}' is {total}, which is not a multiple of {product}. Use {sizes}.")
    if size is None:
        return Batch(total, total // known, count or 1)
    return Batch(total, size, total // (size * replicas))
