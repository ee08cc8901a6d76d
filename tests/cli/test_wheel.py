import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_runs_from_a_read_only_install_of_the_wheel(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert (site / "halfstep/py.typed").exists()

    home.mkdir()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment.update(PYTHONPATH=str(site), HOME=str(home), HALFSTEP_KERNELS="numba")
    options = {"cwd": home, "env": environment}
    # File modes bind root only once it has given up this capability.
    unprivileged = []
    if os.geteuid() == 0 and shutil.which("setpriv"):
        drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        if subprocess.run([*drop, "true"], capture_output=True).returncode == 0:
            unprivileged = drop
    installed = set(site.rglob("*"))
    run("chmod", "-R", "a-w", site)
    try:
        where = "import importlib.util as u; print(u.find_spec('halfstep').origin)"
        assert run(sys.executable, "-c", where, **options).startswith(str(site))
        output = run(*unprivileged, site / "bin/halfstep", "demo", "--steps", "4", **options)
    finally:
        run("chmod", "-R", "u+w", site)

    losses = [float(loss) for loss in re.findall(r"step \d/4 +loss (\S+)", output)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] - 1
    if unprivileged or os.geteuid() != 0:
        assert set(site.rglob("*")) == installed
        assert list(home.rglob("*.nbi")), "the kernels were not cached in the user's own folder"
