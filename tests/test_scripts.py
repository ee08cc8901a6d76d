"""`scripts/test` refuses a wrong torch version before it installs anything."""

import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("bash"), reason="the scripts need bash")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--torch"], "takes a release"),
        (["--quick", "--torch"], "or 'latest', not ''"),
        (["--torch", "--quick"], "not '--quick'"),
        (["--torch="], "takes a release"),
        (["--torch", "newest"], "not 'newest'"),
        (["tests/optim", "--torch=../2.11"], "not '../2.11'"),
        (["--torch", "2.9"], "2.9 is too old"),
        (["--torch", "2.11", "--torch", "latest"], "takes one release"),
    ],
)
def test_a_wrong_torch_version_gets_one_line(arguments, words, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "scripts", tmp_path / "scripts")
    command = ["bash", tmp_path / "scripts" / "test", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and words in line
    assert [path.name for path in tmp_path.iterdir()] == ["scripts"]
