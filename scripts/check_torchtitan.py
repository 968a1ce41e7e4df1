"""Train torchtitan's debug models with moedist's experts and with its own, on 2 and 4 CPU ranks, and compare them.

It needs the extra `titan`, and no network. It also runs the recipe and the command of docs/frameworks.md as they are.
"""

import argparse
import contextlib
import gc
import importlib
import json
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

ROOT = Path(__file__).resolve().parents[1]
WORDS = [f"w{number}" for number in range(256)]
# Python runs this file as it starts, so that torchtitan's own entry point gets what a CPU needs.
SITE = "import os\nif 'LOCAL_RANK' in os.environ:\n    import harness.titan.on_cpu\n"


def write_assets(folder: Path) -> None:
    """Write a tokenizer and documents where the debug models look for them. A document is a run of numbered words."""
    (assets := folder / "tests" / "assets" / "tokenizer").mkdir(parents=True, exist_ok=True)
    vocabulary = {word: number for number, word in enumerate([*WORDS, "<s>", "</s>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(assets / "tokenizer.json"))
    (assets / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    draws = random.Random(0)
    texts = [" ".join(WORDS[draws.randrange(32) :][: draws.randint(8, 28)]) for _ in range(2000)]
    (data := assets.parent / "c4_test").mkdir(exist_ok=True)
    (data / "data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    (folder / "sitecustomize.py").write_text(SITE)


def environment(folder: Path) -> dict[str, str]:
    """Return variables that hide the GPUs, keep torchrun and gloo on loopback, and keep datasets offline."""
    return {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT, ROOT / "scripts"])),
        "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"),
        "GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "PET_RDZV_BACKEND": "c10d",
        "PET_RDZV_ENDPOINT": "127.0.0.1:0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    }  # fmt: skip


def cases_passed(only: list[str]) -> list[bool]:
    """Run the cases. They are imported only now, since the libraries read the environment as they are imported."""
    importlib.import_module("harness.titan.on_cpu")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="torch|spmd_types")
    cases = importlib.import_module("harness.titan.cases")
    gc.freeze()  # a collection in a forked rank would copy every page that holds what has been imported
    return list(cases.verdicts(only))


def docs_pass(folder: Path) -> bool:
    section = (ROOT / "docs" / "frameworks.md").read_text().split("\n## torchtitan\n")[1].split("\n## ")[0]
    blocks = dict(re.findall(r"```(python|sh)\n(.*?)```", section, re.DOTALL))
    (folder / "my_runs.py").write_text(blocks["python"])
    done = subprocess.run(blocks["sh"], shell=True, capture_output=True, text=True)
    log = re.sub(r"\x1b\[[\d;]*m", "", done.stdout + done.stderr)
    losses = [float(loss) for loss in re.findall(r"step: +\d+ +loss: +(\S+)", log)]
    if done.returncode or "-> MoedistExperts.Config" not in log or not losses or not losses[-1] < losses[0] - 1:
        print(f"{log[-8000:]}\nFAILED: the docs' command", flush=True)
        return False
    print(f"ok: the docs' command: loss {losses[0]:.3f} to {losses[-1]:.3f}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the checks whose titles hold any of these, such as tp=2 or docs")
    only = parser.parse_args().only or [""]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_assets(folder := Path(scratch))
        os.environ.update(environment(folder))
        passed = cases_passed(only) if only != ["docs"] else []
        passed += [docs_pass(folder)] if {"", "docs"} & set(only) else []
    sys.exit(0 if passed and all(passed) else "a check has failed, or none was chosen")


if __name__ == "__main__":
    main()
