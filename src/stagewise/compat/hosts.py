"""Parse DeepSpeed's hostfile, its host filters, and the environment variables to forward to other hosts."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from stagewise.config.files import MAX_BYTES, decode, read_bytes
from stagewise.errors import ConfigError
from stagewise.utils.text import listed

Slots = dict[str, list[int]]  # by host, in the hostfile's order
MOST_SLOTS = 1024
_HOST = r"\w[\w.:%@-]*"  # cannot be mistaken for an ssh option
_HOSTFILE_LINE = rf"({_HOST})\s+slots\s*=\s*(\d{{1,9}})(\s+max[-_]slots=\d+)?\s*(#.*)?"
FORWARDED_PREFIXES = "NCCL", "GLOO", "PYTHON", "MLFLOW", "MV2", "UCX", "STAGEWISE"
MORE_PREFIXES = "STAGEWISE_EXPORT_ENVS"  # the variable through which a script that calls the launcher adds its own
DEFAULT_HOSTFILE = "/job/hostfile"


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each line that is neither blank nor a comment."""
    text = decode(read_bytes(path, str(path), MAX_BYTES), str(path))
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield f"{path}, line {number}", line.strip()


def read_hostfile(path: Path) -> Slots:
    slots: Slots = {}
    for where, line in _lines(path):
        found = re.fullmatch(_HOSTFILE_LINE, line, re.IGNORECASE)
        if not found or not 0 < int(found[2]) <= MOST_SLOTS:
            raise ConfigError(f"{where}: {line[:80]!r} must read 'HOST slots=N', with N from 1 to {MOST_SLOTS}.")
        if found[1].lower() in map(str.lower, slots):
            raise ConfigError(f"{where}: the host {found[1]!r} is listed twice. Keep one.")
        slots[found[1]] = list(range(int(found[2])))
    if not slots:
        raise ConfigError(f"{path} names no host. Each line must read 'HOST slots=N'.")
    return slots


def filtered(slots: Slots, text: str, keeps: bool) -> Slots:
    """Apply an --include or --exclude filter such as "one@two:0,2"."""
    flag, hosts = "--include" if keeps else "--exclude", {host.lower(): host for host in slots}
    named: dict[str, set[int]] = {}
    for part in text.split("@"):
        name, colon, numbers = part.strip().partition(":")
        if (host := hosts.get(name.lower())) is None:
            raise ConfigError(f"{flag} names the host {name!r}, but the hosts are {listed(slots)}.")
        own = [number.strip() for number in numbers.split(",")] if colon else list(map(str, slots[host]))
        if unknown := set(own) - set(map(str, slots[host])):
            raise ConfigError(f"{flag} names the slot {listed(unknown)} of {host!r}, which has {len(slots[host])}.")
        named.setdefault(host, set()).update(map(int, own))
    left = {host: [slot for slot in own if (slot in named.get(host, ())) == keeps] for host, own in slots.items()}
    if not any(left.values()):
        raise ConfigError(f"{flag} leaves no slot.")
    return {host: own for host, own in left.items() if own}


def fetch_hostfile(hostfile_path: str) -> dict[str, int] | None:
    path = Path(hostfile_path)
    return {host: len(own) for host, own in read_hostfile(path).items()} if path.is_file() else None


def parse_inclusion_exclusion(resource_pool: dict[str, int], inclusion: str, exclusion: str) -> Slots:
    if inclusion and exclusion:
        raise ConfigError("Give only one of --include and --exclude.")
    slots = {host: list(range(count)) for host, count in resource_pool.items()}
    return filtered(slots, inclusion or exclusion, bool(inclusion)) if inclusion or exclusion else slots


def passed_on() -> dict[str, str]:
    prefixes = *FORWARDED_PREFIXES, *os.environ.get(MORE_PREFIXES, "").split()
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    for folder in (Path.home(), Path()):
        path = folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")
        for where, line in _lines(path) if path.is_file() else ():
            if not (found := re.fullmatch(r"""(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(?:"(.*)"|'(.*)'|(.*))""", line)):
                raise ConfigError(f"{where} must read NAME=VALUE.")
            variables[found[1]] = "".join(filter(None, found.groups()[1:]))
    return variables
