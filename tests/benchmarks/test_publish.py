"""The command that regenerates the manual's figures."""

import importlib
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from halfstep.internals import cpu_multiplies_in

ROOT = Path(__file__).parents[2]
if sys.platform != "linux":
    pytest.skip("it measures only on Linux", allow_module_level=True)
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "benchmarks")
    markup, results, sections, tables = (
        importlib.import_module(f"publishing.{name}")
        for name in ("markup", "results", "sections", "tables")
    )

HERE, OLD = results.Origin("new", "this CPU"), results.Origin("old", "this CPU")
PAIR = sections.Section("pair", "timed", {k: sections.Call(f"m.{k}", {}) for k in "ab"})
SEEDED = sections.Section("seeded", "untimed", {"all": sections.Call("m.c", {})}, seeded=True)
NOTHING = dict.fromkeys(sections.every_section())


def block(name, text):
    return f"<!-- publish.py: {name} -->\n\n{text}\n\n<!-- /publish.py -->"


def work(store, origin, runs, most=None, chosen=(PAIR, SEEDED)):
    """Saves a result for what is missing, and stops in the middle of the call after `most`."""
    done = []
    for _, run, name, call, path in store.missing([(s, origin) for s in chosen], runs):
        if len(done) == most:
            break
        store.save(path, origin, run, [origin.source, run, call.keywords], seconds=1)
        done.append(f"{name}{run}")
    return done


def test_a_figure_is_the_median_with_its_range():
    assert markup.spread([1.03, 0.78, 0.9]) == "0.90 (0.78 to 1.03)"
    assert markup.spread([850.2, 849.9, 850.1], ".0f") == "850"
    assert markup.spread([-1e-6, 0.002, 1e-6], "+.2%") == "0.00% (0.00% to +0.20%)"
    assert markup.spread([]) == markup.middle([]) == ""


def test_only_the_text_between_markers_is_rewritten():
    page = f"Before\n\n{block('a', 'old')}\n\nBetween\n\n{block('b', 'kept')}\n\nAfter\n"
    new = markup.rewrite(page, lambda name, _: {"a": r"new \1"}.get(name))
    assert new == page.replace("old", r"new \1")


@pytest.mark.parametrize("marker", ["<!-- publish.py: a -->", "<!-- /publish.py -->"])
def test_a_lost_marker_is_refused_before_it_swallows_prose(marker):
    page = f"{block('a', 'old')}\n\nProse\n\n{block('b', 'old')}".replace(marker, "", 1)
    with pytest.raises(ValueError, match="needs one"):
        markup.rewrite(page, lambda *_: "new")


def test_the_manual_has_a_block_for_each_table_and_keeps_it_without_results():
    names = set()
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text(encoding="utf-8")
        markup.rewrite(text, lambda name, _: names.add(name))
        assert markup.rewrite(text, partial(tables.fill, NOTHING)) == text
    assert names == {*tables.TABLES, "jobs"}
    with pytest.raises(ValueError, match="no table 'stepz'"):
        tables.fill(NOTHING, "stepz", "")


def test_every_section_is_shown():
    figures = tables.Figures(NOTHING)
    for make in tables.TABLES.values():
        make(figures)
    assert {*figures.used, *sections.JOBS} == NOTHING.keys()


def test_it_takes_run_1_of_everything_first_and_resumes(tmp_path):
    store = results.Results(tmp_path)
    assert work(store, HERE, runs=2, most=4) == ["a1", "b1", "all1", "a2"]
    assert len(store.measured(PAIR, HERE).runs) == 1  # half a run does not count
    assert work(store, HERE, runs=2) == ["b2", "all2"]
    assert work(store, HERE, runs=2) == []
    assert [run["all"][2] for run in store.measured(SEEDED, HERE).runs] == [
        {"seed": 0},
        {"seed": 1},
    ]


def test_two_commands_share_the_work(tmp_path):
    busy = results.Results(tmp_path).missing([(PAIR, HERE)], runs=1)
    assert next(busy)[2] == "a"
    assert work(results.Results(tmp_path), HERE, runs=1) == ["b1", "all1"]
    busy.close()
    assert work(results.Results(tmp_path), HERE, runs=1) == ["a1"]


@pytest.mark.parametrize("other", [OLD, results.Origin("new", "another CPU")])
def test_runs_of_other_sources_or_machines_are_never_mixed_in(tmp_path, other):
    store = results.Results(tmp_path)
    work(store, other, runs=3)
    assert work(store, HERE, runs=3, most=1) == ["a1"]
    assert store.measured(PAIR, HERE).origin == other
    work(store, HERE, runs=3, most=1)
    found = {each.name: store.measured(each, HERE) for each in (PAIR, SEEDED)}
    assert found["pair"].runs == [{"a": ["new", 1, {}], "b": ["new", 1, {}]}]
    caption = markup.caption(found | {"absent": None}).replace("\n", " ")
    assert "`pair`: 1 run of source new on this CPU." in caption
    assert f"`seeded`: 3 runs of source {other.source} on {other.machine}." in caption
    assert "`absent`: not measured." in caption


def test_a_call_with_other_sizes_is_measured_again(tmp_path):
    store = results.Results(tmp_path)
    work(store, HERE, runs=1)
    changed = PAIR._replace(calls=PAIR.calls | {"b": sections.Call("m.b", {"rounds": 9})})
    assert store.measured(changed, HERE) is None
    assert work(store, HERE, runs=1, chosen=[changed]) == ["b1"]


def test_the_digest_follows_the_code_that_is_measured_and_no_other(tmp_path):
    def digest_after_editing(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("edited")
        return results.source_digest(tmp_path / "src", tmp_path / "benchmarks")

    first, second = map(digest_after_editing, ("src/kernels/a.py", "benchmarks/step.py"))
    assert first != second == digest_after_editing("benchmarks/publishing/tables.py")
    assert digest_after_editing("src/kernels/b.py") != second


def test_a_time_is_the_median_of_the_runs_ratios_whatever_their_load():
    set_ups = sections.SET_UPS["lstm"]
    runs = [
        {"all": {k: {"steps": ours if k == sections.BF16 else stock} for k in set_ups}}
        for stock, ours in (([1, 2, 9], [0.5, 1, 1]), ([10] * 3, [9, 9, 30]), ([2] * 3, [1.2] * 3))
    ]
    text = tables.fill(NOTHING | {"lstm": results.Measured(HERE, runs, 1)}, "steps", "")
    assert markup.rows_of(text)[-1] == ["", f"`{sections.BF16}`", "0.60 (0.50 to 0.90)", "", ""]


def test_a_difference_in_loss_is_from_stock_with_the_same_seed():
    runs = [{"all": {"task": {"stock fp32": loss, "ours": 1.01 * loss}}} for loss in (2, 1.9, 2.2)]
    text = tables.fill(
        NOTHING | {"convergence": results.Measured(HERE, runs, 1)}, "convergence", ""
    )
    differences = [row[-1] for row in markup.rows_of(text)]
    assert differences == ["Its seeds: -5.00% to +10.00%", "+1.00%"]


def test_a_job_that_was_not_run_again_keeps_its_row():
    redone, kept = ([sections.JOBS[k][0], *"1234", "earlier"] for k in ("job-0.5b", "job-1b"))
    held = {"peaks": {"train": 2**30, "save": 2**29}, "seconds": [9, 2, 2, 9]}
    away = {"peaks": {"train": 2**27, "save": 2**28}, "seconds": [1, 3, 3, 1]}
    run = {"all": {"held": held, "away": away, "budget": 2**29}}
    for count, ratio in ((2, ""), (3, "1.50")):  # a ratio takes three runs
        found = NOTHING | {"job-0.5b": results.Measured(HERE, [run] * count, 1)}
        text = tables.fill(found, "jobs", markup.table("abcdef", [redone, kept]))
        first, second = markup.rows_of(text)
        assert (first[1:5], second) == (["1,024", "512", "256", ratio], kept)
        assert f"{count} runs of source new" in first[5]


def publish(*arguments):
    command = [sys.executable, ROOT / "benchmarks/publish.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_wrong_section_is_refused_with_the_right_ones(tmp_path):
    done = publish("gtp", "--results", tmp_path)
    assert done.returncode == 2 and "no section 'gtp'" in done.stderr and "gpt-peaks" in done.stderr
    assert not list(tmp_path.iterdir())


def test_sections_for_the_other_kind_of_cpu_are_left_out(tmp_path):
    done = publish("lstm", "lstm-wide", "--runs", "0", "--small", "--results", tmp_path)
    other = "without bf16: lstm-wide" if cpu_multiplies_in(torch.bfloat16) else "with bf16: lstm"
    assert f"Left out, since they need a CPU {other}" in done.stdout.splitlines(), done.stderr


@pytest.mark.slow
def test_a_small_run_rewrites_a_copy_of_the_manual_and_is_not_repeated(tmp_path):
    page = ROOT / "docs/performance.md"
    before, arguments = page.read_text(), ("planning", "--small", "--results", tmp_path)
    first, second = (publish(*arguments, "--runs", "1") for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "planning, run 1" in first.stdout and "run 1" not in second.stdout
    blocks = {}
    markup.rewrite((tmp_path / "small/docs/performance.md").read_text(), blocks.__setitem__)
    ((layers, milliseconds, _),) = markup.rows_of(blocks["planning"])
    assert layers == "2" and float(milliseconds) > 0
    assert "`planning`: 1 run of source" in blocks["planning"]
    assert page.read_text() == before
