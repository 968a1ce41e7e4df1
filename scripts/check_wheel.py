"""Build the wheel from the tracked files, check what it holds, and run it from another directory.

It is installed into a scratch environment that borrows this one's dependencies, so only setuptools is downloaded.
"""

import argparse
import os
import shutil
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHIPPED = {"moedist": "moedist", "configs": "moedist/configs", "csrc": "moedist/csrc"}  # in a clone, and in the wheel
PIP = sys.executable, "-m", "pip", "--quiet"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2"
LOOPBACK = "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
ORIGINS = (
    "import moedist.configs as c, moedist.runtime.kernels.nvrtc as n; print(n.__file__, c.__file__, n.CSRC, sep='\\n')"
)


def run(*command: str | Path, folder: Path, environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(map(str, command))} ended with status {done.returncode}")
    return done.stdout


def tracked_files() -> list[str]:
    return [name for name in run("git", "ls-files", "-z", folder=ROOT).split("\0") if (ROOT / name).is_file()]


def build(files: list[str], scratch: Path) -> Path:
    """Build the wheel from a copy, since setuptools leaves a build/ by the source and ships what an older one holds."""
    for name in files:
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "source" / name)
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", "dist", "./source", folder=scratch)
    shutil.rmtree(scratch / "source")
    (wheel,) = (scratch / "dist").iterdir()
    return wheel


def check_contents(wheel: Path, files: list[str]) -> None:
    """Exit unless the wheel holds its metadata, the licence and every file of the shipped folders, and nothing else."""
    metadata = "-".join(wheel.name.split("-")[:2]) + ".dist-info"
    wanted = {f"{SHIPPED[top]}/{rest}" for top, _, rest in (name.partition("/") for name in files) if top in SHIPPED}
    wanted |= {"moedist/py.typed", f"{metadata}/licenses/LICENSE"}
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    if missing := wanted - held:
        sys.exit(f"{wheel.name} lacks {sorted(missing)}; add them to packages or package-data in pyproject.toml")
    if extra := {name for name in held - wanted if not name.startswith(f"{metadata}/")}:
        sys.exit(f"{wheel.name} holds {sorted(extra)}; only {', '.join(SHIPPED)} belong in it")


def install(wheel: Path, home: Path) -> Path:
    """Install the wheel into a new environment, and return that environment's Python."""
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(*PIP, "--python", python, "install", "--no-deps", "--no-index", "--ignore-installed", wheel, folder=home)
    # A folder that a .pth file adds comes last, and its own .pth files are not run, so an editable install stays out.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return python


def check_runs(python: Path, version: str, scratch: Path) -> None:
    (folder := scratch / "another directory").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"XDG_CACHE_HOME": str(scratch / "cache"), "OMP_NUM_THREADS": "1"}

    def output_of(*arguments: str) -> str:
        return run(python, *arguments, folder=folder, environment=environment)

    origins = output_of("-c", ORIGINS).splitlines()
    if not all(Path(origin).is_relative_to(python.parents[1]) for origin in origins):
        sys.exit(f"the code, the configs and csrc were found at {origins}; all must be under {python.parents[1]}")
    print(report := output_of("-m", "moedist"), flush=True)
    if not report.startswith(f"moedist {version} in {python.parents[1]}") or "cannot run" in report:
        sys.exit(f"python -m moedist must report version {version}, from the wheel, and that every op can run")
    print(log := output_of(*TORCHRUN, *LOOPBACK, "-m", "moedist.train", "steps=2"))
    if "loss" not in log:
        sys.exit("the trainer ended without reporting a loss")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, files = Path(name).resolve(), tracked_files()
        wheel = build(files, scratch)
        check_contents(wheel, files)
        check_runs(install(wheel, scratch / "environment"), wheel.name.split("-")[1], scratch)
    print(f"{wheel.name} is complete, and runs")


if __name__ == "__main__":
    main()
