"""Keep a run's losses in a CSV file and a plot, and its sample generations in a JSON Lines file."""

import csv
import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stagewise.cli.finetune.files import HISTORY, PLOT, SAMPLES

_COLUMNS = "step", "loss", "lr", "validation_loss"


class History:
    def __init__(self, folder: Path, step: int) -> None:
        """`step` is the one that the run resumes from. What an earlier attempt recorded after it is dropped."""
        self._folder = folder
        self._rows: dict[int, dict[str, Any]] = {}
        if step and (folder / HISTORY).exists():
            with open(folder / HISTORY, encoding="utf-8-sig", errors="replace", newline="") as file:
                rows = [row for row in csv.DictReader(file) if str(row.get("step")).isdecimal()]
            self._rows = {int(row["step"]): row for row in rows if int(row["step"]) <= step}
        self._write()
        if (path := folder / SAMPLES).exists():  # the run samples this step again
            lines = re.finditer(rb'^\{"step": (\d+),.*\}\n', path.read_bytes(), re.MULTILINE)
            path.write_bytes(b"".join(line[0] for line in lines if int(line[1]) < step))

    def add_step(self, step: int, loss: float, lr: float) -> None:
        self._rows[step] = row = {"step": step, "loss": loss, "lr": lr}
        with open(self._folder / HISTORY, "a", newline="") as file:
            csv.DictWriter(file, _COLUMNS).writerow(row)

    def add_validation(self, step: int, loss: float) -> None:
        self._rows.setdefault(step, {"step": step})["validation_loss"] = loss
        self._write()

    def add_sample(self, step: int, prompt: str, text: str) -> None:
        with open(self._folder / SAMPLES, "a") as file:
            file.write(json.dumps({"step": step, "prompt": prompt, "generated": text}) + "\n")

    def _write(self) -> None:
        with open(draft := self._folder / f".{HISTORY}", "w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, _COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(self._rows.values())
        draft.replace(self._folder / HISTORY)

    def plot(self) -> bool:
        """Return false if Matplotlib is not installed."""
        if find_spec("matplotlib") is None:
            return False
        from matplotlib.figure import Figure

        axes = (figure := Figure(figsize=(8, 4.5), layout="constrained")).subplots()
        for column, label, style in (("loss", "training", "-"), ("validation_loss", "validation", "o-")):
            if points := {
                step: float(row[column]) for step, row in self._rows.items() if row.get(column) not in (None, "")
            }:
                axes.plot(list(points), list(points.values()), style, label=label)
        axes.set(xlabel="step", ylabel="loss")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
        figure.savefig(self._folder / PLOT)
        return True
