import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
import torch
from diagnosis import planted
from support import prepare
from torch import nn

import halfstep
from halfstep.cli import main

NAME = '<b id="x">&amp;[red]\x1b[31m\n$x$ 層'
SHOWN = r'<b id="x">&amp;[red]\x1b[31m\n$x$ 層'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), ""
        self.feed(html)
        self.plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", html)]

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.words += data


@pytest.fixture
def results():
    model = nn.Sequential()
    model.add_module(NAME, halfstep.recompute(planted.forward_overflow()))
    diagnosis = halfstep.diagnose(model, lambda: planted.loss_of(model))
    run = prepare(model, torch.optim.AdamW(model.parameters()), "fp16")
    run.backward(planted.loss_of(model))
    run.step()
    return run.report(), diagnosis


def test_names_stay_text_in_every_form(results, tmp_path):
    for result in results:
        assert SHOWN in str(result) and "\x1b" not in str(result)
        result.save(tmp_path / "new" / "page.html")
        saved = (tmp_path / "new" / "page.html").read_text(encoding="utf-8")
        for page in map(Page, (result._repr_html_(), saved)):
            assert SHOWN in page.words and len(page.plots) == 2
            assert not page.tags & {"b", "script", "link", "img"}
            assert not page.attributes & {"id", "src", "href"}


@pytest.mark.parametrize("name", ["[/bold]", "[link=x]:smile:\\", "long " * 60, "層層"])
def test_a_table_is_the_same_plain_text_in_any_terminal(name, monkeypatch):
    model = nn.Sequential()
    model.add_module(name, planted.linear())
    diagnosis = halfstep.diagnose(model, lambda: planted.loss_of(model))
    text = str(diagnosis)
    for variable, value in (("FORCE_COLOR", "1"), ("COLUMNS", "20"), ("TERM", "dumb")):
        monkeypatch.setenv(variable, value)
        assert str(diagnosis) == text
    heading, _, *rows = text.partition("Outputs")[2].split("\n\n")[1].splitlines()
    assert rows[0].startswith(f"  {name}  ") and text.replace(name, "").isascii()
    assert {len(row) + row.count("層") for row in rows} == {len(heading)}  # it is two cells wide


def test_the_data_is_strict_json(results):
    report, diagnosis = (json.loads(json.dumps(r.to_dict(), allow_nan=False)) for r in results)
    assert report == results[0].to_dict() and report["regions"][0]["name"] == NAME
    assert diagnosis["first_overflow"] == f"{NAME}.3" and diagnosis["examined_loss"] is None
    assert diagnosis["policy"] == repr(results[1].policy)


@pytest.mark.slow
@pytest.mark.long
def test_a_terminal_gets_the_rows_that_matter_and_a_page_gets_all():
    layers = [nn.Sequential(planted.linear(), nn.LayerNorm(16)) for _ in range(100)]
    layers[77] = nn.Sequential(planted.linear(1e3), planted.linear(2e3), nn.LayerNorm(16))
    model = nn.Sequential(*layers)
    diagnosis = halfstep.diagnose(model, lambda: planted.loss_of(model), "fp16")
    assert re.search(r"^! 77\.1 ", str(diagnosis), re.MULTILINE)
    assert len(str(diagnosis).splitlines()) < 100
    assert diagnosis._repr_html_().count("<tr") > 600


def test_bad_input_leaves_the_old_page(results, tmp_path):
    (path := tmp_path / "page.html").write_text("old")
    with pytest.raises(TypeError, match="Report or a Diagnosis"):
        results[0].save(path, "title")
    assert path.read_text() == "old"


@pytest.mark.slow
def test_the_demo_writes_one_page_with_every_plot(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("halfstep.cli.demo._WIDTH", 64)
    monkeypatch.setattr("halfstep.cli.demo._SAMPLE_BYTES", 2)
    path = tmp_path / "demo.html"
    assert main(["demo", "--steps", "2", "--report", str(path)]) == 0
    titles = [plot.get("aria-label").split()[0] for plot in Page(path.read_text("utf-8")).plots]
    assert titles == ["Memory", "Loss", "Activations,", "Gradients,"]
    assert "The report is in" in capsys.readouterr().out


def test_the_demo_refuses_a_bad_place_before_it_trains(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("words " * 400)
    for place, reason in (
        (tmp_path, "a folder"),
        (text, "overwrite"),
        (text / "x", "not a folder"),
    ):
        assert main(["demo", str(text), "--report", str(place)]) == 1
        printed = capsys.readouterr()
        assert reason in printed.err and not printed.out
    assert text.read_text() == "words " * 400
