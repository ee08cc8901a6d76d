import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import halfstep
from halfstep.cli import comparison, main
from halfstep.cli.comparison import StockTrainer
from halfstep.cli.language_model import ByteTransformer, Corpus
from halfstep.cli.text import default_text

ROOT = Path(__file__).parents[2]
DEMO = [sys.executable, "-m", "halfstep", "demo"]
EVERYTHING = "halfstep, everything on"
ROW = re.compile(r"^ *(\S.*?) +(\S+) +\d+ ms +\S+x +(\S+) MiB +\S+x", re.MULTILINE)

pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """One run of the demo, from a read-only install of the wheel."""
    tmp_path = tmp_path_factory.mktemp("wheel")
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
    environment.update(HALFSTEP_ARITHMETIC="wide", PYTHONIOENCODING="ascii")
    file = home / "[bold]caf\u00e9\x1b[31m.txt"
    file.write_text(default_text()[:20_000], encoding="utf-16", newline="\r\n")
    arguments = "demo", file.name, "--steps", "10", "--precision", "BFloat16"
    options = {"cwd": home, "env": environment}
    # File modes bind root only once it has given up this capability.
    unprivileged = []
    if os.geteuid() == 0 and shutil.which("setpriv"):
        drop = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
        if subprocess.run([*drop, "true"], capture_output=True).returncode == 0:
            unprivileged = drop
    files = set(site.rglob("*"))
    run("chmod", "-R", "a-w", site)
    try:
        where = "import importlib.util as u; print(u.find_spec('halfstep').origin)"
        assert run(sys.executable, "-c", where, **options).stdout.startswith(str(site))
        done = run(*unprivileged, site / "bin/halfstep", *arguments, **options)
    finally:
        run("chmod", "-R", "u+w", site)
    bound = bool(unprivileged) or os.geteuid() != 0
    return SimpleNamespace(done=done, site=site, files=files, home=home, bound=bound)


def test_the_demo_runs_from_a_read_only_install_of_the_wheel(installed):
    losses = [float(loss) for loss in re.findall(r"step \d+/10 +loss (\S+)", installed.done.stdout)]
    assert len(losses) == 10
    assert losses[3] < losses[0] - 1
    if installed.bound:
        assert set(installed.site.rglob("*")) == installed.files
        assert list(installed.home.rglob("*.nbi")), "the kernels were not cached for the user"


def test_the_demo_learns_what_fp32_does_in_less_memory(installed):
    done = installed.done
    assert (done.returncode, done.stderr) == (0, "")
    assert r"[bold]caf\xe9\x1b[31m.txt, 20,000 characters" in done.stdout
    assert "step 10/10" in done.stdout
    assert "\x1b" not in done.stdout
    rows = {name: figures for name, *figures in ROW.findall(done.stdout.replace("|", " "))}
    assert list(rows) == ["PyTorch fp32", "PyTorch autocast bf16", "halfstep bf16", EVERYTHING]
    stock_loss, stock_memory = map(float, rows["PyTorch fp32"])
    loss, memory = map(float, rows["halfstep bf16"])
    assert loss == pytest.approx(stock_loss, rel=0.01)
    assert loss < 0.7 * math.log(256)
    assert memory < 0.9 * stock_memory
    least_loss, least_memory = map(float, rows[EVERYTHING])
    assert least_loss == pytest.approx(stock_loss, rel=0.02)
    assert least_memory < 0.6 * memory


@pytest.mark.long
def test_a_memory_setting_is_shown_beside_stock_checkpoints(capsys):
    assert main(["demo", "--steps", "2", "--precision", "fp32", "--memory", "min"]) == 0
    rows = {name: figures for name, *figures in ROW.findall(capsys.readouterr().out)}
    plain, ours = rows["PyTorch fp32"], rows["halfstep fp32, min"]
    assert ours[0] == plain[0] == rows["PyTorch fp32, checkpoints"][0]
    assert float(ours[1]) < 0.8 * float(plain[1])


def test_a_budget_that_cannot_be_met_gets_one_line(capsys):
    assert main(["demo", "--steps", "2", "--precision", "fp32", "--memory", "1MiB"]) == 1
    errors = capsys.readouterr().err
    assert "cannot be met: this step needs more than" in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing\n.txt"], "does not exist"),
        (["."], "is a folder"),
        ([os.devnull], "is empty"),
        (["--memory", "6"], "ambiguous"),
        (["--precision", "bf17"], "Unknown precision 'bf17'"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(arguments, cause, capsys):
    assert main(["demo", *arguments]) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert cause in errors
    assert errors.count("\n") == 1


@pytest.mark.parametrize("steps", ["0", "-3", "1.5", "many"])
def test_steps_must_be_a_positive_whole_number(steps, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--steps", steps])
    assert "whole number" in capsys.readouterr().err


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"halfstep {halfstep.__version__}\n"


def test_ctrl_c_gives_no_traceback():
    with subprocess.Popen(
        DEMO,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # ignored in `job &`
    ) as demo:
        demo.stdout.readline()
        demo.send_signal(signal.SIGINT)
        _, errors = demo.communicate()
    assert (demo.returncode, errors) == (130, "halfstep: interrupted\n")


def test_a_closed_pipe_gives_no_traceback():
    with subprocess.Popen(DEMO, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as demo:
        demo.stdout.close()
        errors = demo.stderr.read()
    assert (demo.returncode, errors) == (141, b"")


def test_peak_memory_is_16_bytes_a_parameter_when_activations_are_few():
    model = ByteTransformer(width=256, depth=2, context=1)
    parameters = sum(weight.numel() for weight in model.parameters())
    for _ in range(2):  # one measurement leaves nothing for the next to count
        peak = comparison.peak_tensor_bytes(StockTrainer, model, torch.tensor([[1, 2]]))
        assert peak == pytest.approx(16 * parameters, rel=0.02)


def test_a_slow_rival_is_stopped_but_never_the_baseline_or_ours(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(comparison, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    class Slow(StockTrainer):
        def step(self, batch, learning_rate):
            clock.now += 2
            return super().step(batch, learning_rate)

    set_ups = {"base": StockTrainer, "slow": Slow, "quick": StockTrainer, "ours": Slow}
    model, corpus = ByteTransformer(64, 1, 8), Corpus(default_text(), 8)
    results = comparison.compare(set_ups, model, corpus, 5, lambda done, loss: None)
    assert [len(each.step_seconds) for each in results] == [5, 2, 5, 5]
    assert [each.stopped for each in results] == [False, True, False, False]
