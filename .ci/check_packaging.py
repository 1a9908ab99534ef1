"""Checks that the last commit installs from a wheel and from a git URL, and runs outside the checkout.

Each install goes into a temporary directory, and borrows the dependencies of the running interpreter.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PIP = (sys.executable, "-m", "pip", "--quiet")


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    """Returns a command's output, and raises if it fails."""
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def require_none(problem: str, names: set[str]) -> None:
    """Ends the check if there are any `names`."""
    if names:
        sys.exit(f"{problem}: {', '.join(sorted(names))}")


def check_contents(site: Path, source: Path) -> None:
    """The install holds the whole package, its hparams sets, and nothing else."""
    top_level = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    require_none("Stray top-level names", top_level - {"worldmodel_rl", "bin"})

    tracked = run("git", "ls-files", "worldmodel_rl", cwd=source).splitlines()
    sets = [f"worldmodel_rl/hparams/{path.name}" for path in source.glob("hparams/*.toml")]
    require_none("Not installed", {name for name in tracked + sets if not (site / name).exists()})


def check_commands(site: Path, source: Path) -> None:
    """Both ways to start the program list every hparams set."""
    # -S skips .pth files, so that an editable install of the checkout cannot stand in for this one.
    python = (sys.executable, "-S")
    search_path = [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}
    sets = {path.stem for path in source.glob("hparams/*.toml")}
    for program in ([str(site / "bin" / "worldmodel-rl")], ["-m", "worldmodel_rl"]):
        listing = run(*python, *program, "hparams", cwd=site.parent, env=env)
        require_none("Sets not listed", {name for name in sets if name not in listing})


def main() -> None:
    """Installs the package both ways and checks each."""
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        source = scratch / "source"
        # As on Windows by default, a symbolic link would become a text file.
        run("git", "clone", "--quiet", "--config", "core.symlinks=false", CHECKOUT, source)
        run(*PIP, "wheel", "--no-deps", "--wheel-dir", scratch, source)
        (wheel,) = scratch.glob("*.whl")

        for kind, requirement in {"wheel": str(wheel), "git": f"git+{source.as_uri()}"}.items():
            site = scratch / kind
            run(*PIP, "install", "--no-deps", "--target", site, requirement)
            check_contents(site, source)
            check_commands(site, source)
            print(f"The {kind} install is complete and runs.")


if __name__ == "__main__":
    main()
