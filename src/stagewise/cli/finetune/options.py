"""The command's options, from its command line and from a YAML file."""

import argparse
from pathlib import Path
from typing import Any

from stagewise.cli import arguments as kinds
from stagewise.cli.arguments import Parser, UsageError, positive_integer
from stagewise.config.files import MAX_BYTES, decode, read_bytes
from stagewise.config.section import suggest

_ALIASES = {"learning_rate": "lr", "batch_size": "batch"}
_PATHS = "model", "data", "out", "eval_data"
_LISTS = "lora_targets", "report_to"
_DURATIONS = {"steps", "epochs"}


class _Store(argparse.Action):
    """Also notes that the option was given, since a file's value must yield even to one that equals the default."""

    def __call__(self, _parser: Any, namespace: Any, values: Any, _option: Any = None) -> None:
        setattr(namespace, self.dest, values)
        namespace.given |= {self.dest}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _Store)
    parser.set_defaults(given=frozenset())
    add = parser.add_argument
    model = add("model", metavar="MODEL", help="a hub name or a folder")
    data = add(
        "data", type=Path, metavar="DATA", help="a text, JSON, JSONL, CSV, TSV or Parquet file, folder or hub name"
    )
    model.required = data.required = (
        False  # --config may give them. With nargs="?", no option could stand between them.
    )
    add("--config", type=Path, metavar="FILE", help="YAML with any of these options; the command line overrides it")
    add("--stages", type=positive_integer, metavar="N")
    add("--out", type=Path, metavar="DIR", help="for the result; the same command resumes from it")
    add("--replicas", type=positive_integer, default=1, metavar="N", help="copies of the pipeline (1)")
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--steps", type=positive_integer, metavar="N")
    duration.add_argument("--epochs", type=kinds.positive_number, metavar="X", help="passes over the data (1)")
    add("--lora", type=positive_integer, metavar="RANK", help="train adapters on all linear layers, and nothing else")
    add("--lora-alpha", type=kinds.positive_number, metavar="X", help="(twice the rank)")
    add("--lora-dropout", type=_probability, metavar="P", help="(0)")
    add(
        "--lora-targets", type=_names, metavar="NAME[,...]", help="modules to adapt, such as q_proj (all linear layers)"
    )
    add(
        "--merge", action="store_true", help="save the model with the adapter merged in, and the adapter in DIR/adapter"
    )
    add("--memory", type=kinds.size, metavar="SIZE", help="the budget of each rank (90%% of what is free)")
    add("--quantize", choices=kinds.QUANTIZATIONS, help="the frozen weights, with bitsandbytes; needs --lora")
    add("--offload", action="store_true", help="use host memory where that is faster (only if nothing else fits)")
    add("--lr", "--learning-rate", type=kinds.positive_number, metavar="X", help="peak LR (5e-5; with --lora 3e-4)")
    add("--warmup", type=kinds.whole_number, metavar="STEPS", help="(5%% of the steps, at most 100)")
    add("--weight-decay", type=kinds.number, default=0.0, metavar="X", help="(0)")
    add("--batch", "--batch-size", type=positive_integer, metavar="ROWS", help="per step (8 micro-batches a replica)")
    add("--micro-batch", type=positive_integer, metavar="ROWS", help="(chosen for each step, to balance their cost)")
    add("--length", type=positive_integer, metavar="TOKENS", help="row length (512 for text, 2048 for records)")
    add("--pack", action="store_true", help="put several records into a row, in place of padding")
    add("--validation", type=kinds.whole_number, metavar="ROWS", help="validation rows (5%%, at most 32)")
    add("--eval-data", type=Path, metavar="FILE", help="validate on this file, and hold no rows of DATA back")
    add("--samples", type=kinds.whole_number, default=1, metavar="N", help="texts to generate at each validation (1)")
    add("--report-to", type=_monitors, metavar="NAME[,...]", help="log to tensorboard, wandb or both")
    add("--save-every", type=positive_integer, metavar="STEPS", help="(a quarter of the steps, at most 200)")
    add("--dtype", type=kinds.dtype_name, help="(bfloat16 on a GPU that has it, else float32)")
    add("--seed", type=kinds.whole_number, default=0, metavar="N", help="(0)")


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("must be one or more names, separated by commas")
    return sorted(set(names))


def _monitors(text: str) -> list[str]:
    if not set(names := _names(text.lower())) <= {"tensorboard", "wandb", "none"}:
        raise argparse.ArgumentTypeError(f"must be tensorboard, wandb, both or none, not {text!r}")
    return [name for name in names if name != "none"]


def _probability(text: str) -> float:
    if kinds.number(text) >= 1:
        raise argparse.ArgumentTypeError(f"must be below 1, not {text!r}")
    return float(text)


def resolve(options: argparse.Namespace) -> None:
    """Fill in the values of the --config file, and check that the options are complete."""
    if options.config is not None:
        values = _read_file(options.config)
        overridden = options.given | (_DURATIONS if options.given & _DURATIONS else set())
        flags = {name for name, value in values.items() if isinstance(value, bool) and getattr(options, name)}
        vars(options).update({name: value for name, value in values.items() if name not in overridden | flags})
    titles = {"model": "MODEL", "data": "DATA", "stages": "--stages", "out": "--out"}
    if lacking := [title for name, title in titles.items() if getattr(options, name) is None]:
        raise UsageError(
            f"the following arguments are required: {', '.join(lacking)}. See 'stagewise finetune --help'."
        )


def _read_file(path: Path) -> dict[str, Any]:
    import yaml

    try:  # as nodes, which keep each value's text and line
        root = yaml.compose(decode(read_bytes(path, str(path), MAX_BYTES), str(path)), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold one option on each line, such as 'stages: 2'.")
    add_arguments(parser := Parser(prog="stagewise finetune"))
    defaults, values = vars(parser.parse_args([])), dict[str, Any]()
    known = defaults.keys() - {"config", "given"}
    for key, node in root.value:
        where, name = f"{path}, line {key.start_mark.line + 1}", str(key.value).lstrip("-").replace("-", "_")
        if (name := _ALIASES.get(name, name)) not in known:
            raise UsageError(f"{where}: {name[:80]!r} is not an option. {suggest(name, sorted(known))}")
        if name in values:
            raise UsageError(f"{where}: {name!r} is given twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) and name in _LISTS else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UsageError(f"{where}: {name!r} takes one value.")
        text = ",".join(item.value for item in items)
        if node.tag.endswith(":null") or not items:
            values[name] = defaults[name]
        elif isinstance(defaults[name], bool):
            if not node.tag.endswith(":bool"):
                raise UsageError(f"{where}: {name!r} must be true or false.")
            values[name] = yaml.safe_load(text)
        else:
            values[name] = _parse(parser, name, str(Path(text).expanduser()) if name in _PATHS else text, where)
    if all(values.get(name) for name in _DURATIONS):
        raise UsageError(f"{path} has both 'steps' and 'epochs'. Keep one.")
    return values


def _parse(parser: Parser, name: str, text: str, where: str) -> Any:
    if name in ("model", "data"):
        return text if name == "model" else Path(text)
    try:
        return getattr(parser.parse_args([f"--{name.replace('_', '-')}={text}"]), name)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def write_file(path: Path, options: argparse.Namespace, resolved: dict[str, Any]) -> None:
    """Write every option, with the values in `resolved` first, as a file that --config reads."""
    import yaml

    values = {name: resolved.get(name, value) for name, value in vars(options).items()}
    values = {
        name: str(each.resolve() if each.exists() else each) if isinstance(each, Path) else each
        for name, each in values.items()
    }
    omitted = "config", "given", "command", "epochs"
    text = yaml.safe_dump({name: each for name, each in values.items() if name not in omitted}, sort_keys=False)
    path.write_text(text, encoding="utf-8")
