import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.evidence import edit_json, rehash, write_comparison

from headrace.measure.records import EvidenceError
from headrace.measure.scrub import scrub
from headrace.measure.tables import code
from headrace.measure.verify import verify

PUBLISHED = sorted(Path(__file__).parents[2].glob("evidence/*/manifest.json"))


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    assert write_comparison(folder, effect=1.2) == verify(folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "copy")


def shorten_a_step(run):
    run["observation"]["cases"][0]["timing"]["step_ends_s"][-1] *= 0.99


def test_the_report_has_the_pair_count_and_a_plot(pristine):
    report = (pristine / "report.md").read_text()
    assert "faster in 0/8" in report and "| worse " in report
    worse = next(line for line in report.splitlines() if line.startswith("16 + 2  decode"))
    assert worse.rindex("o") < worse.index("|")


def test_a_tie_is_reported_with_its_margin(tmp_path):
    write_comparison(tmp_path, tie_margin=0.01, noise=0.0002, effect=1.005)
    assert not verify(tmp_path).losses
    assert "worse in 0, tied (within 1%) in 4" in (tmp_path / "report.md").read_text()


def test_a_version_1_bundle_keeps_its_own_verdicts(tmp_path):
    write_comparison(tmp_path, noise=0.0002, effect=1.005)
    for name in "plan.json", "summary.json":
        edit_json(tmp_path / name, lambda record: record.pop("tie_margin"))
    edit_json(tmp_path / "manifest.json", lambda manifest: manifest.update(version=1))
    rehash(tmp_path)
    assert len(verify(tmp_path).losses) == 4


def test_an_edited_run_fails_by_its_hash(folder):
    edit_json(folder / "runs/005.json", lambda run: run["controls"].update(seconds=2.0))
    with pytest.raises(EvidenceError, match=r"runs/005\.json.*hash"):
        verify(folder)


def test_an_edited_run_fails_after_rehashing(folder):
    edit_json(folder / "runs/005.json", shorten_a_step)
    rehash(folder)
    with pytest.raises(EvidenceError, match=r"summary\.findings\[1\].* but the raw runs give"):
        verify(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda summary: summary["findings"][1].update(verdict="better"),
        lambda summary: summary["findings"][1]["estimate"].update(low=0.80001),
        lambda summary: summary["findings"].pop(1),
        lambda summary: summary["checks"][0].update(tokens_compared=300),
    ],
)
def test_an_edited_summary_fails_after_rehashing(folder, change):
    edit_json(folder / "summary.json", change)
    rehash(folder)
    with pytest.raises(EvidenceError, match="but the raw runs give"):
        verify(folder)


def test_an_edited_report_fails_after_rehashing(folder):
    report = folder / "report.md"
    report.write_text(report.read_text().replace("worse", "better"))
    rehash(folder)
    with pytest.raises(EvidenceError, match=r"report\.md was changed"):
        verify(folder)


@pytest.mark.parametrize("names", [("006", "007"), ("016", "017")])
def test_a_dropped_pair_fails_before_and_after_rehashing(folder, names):
    for name in names:
        (folder / f"runs/{name}.json").unlink()
    with pytest.raises(EvidenceError, match="missing from the bundle"):
        verify(folder)
    rehash(folder)
    with pytest.raises(EvidenceError, match=r"summary\.valid says True"):
        verify(folder)


def test_a_run_outside_the_manifest_fails(folder):
    shutil.copy(folder / "runs/017.json", folder / "runs/018.json")
    with pytest.raises(EvidenceError, match="not in the manifest"):
        verify(folder)


def test_a_manifest_cannot_point_outside_its_folder(folder):
    (folder.parent / "other").write_text("")
    edit_json(folder / "manifest.json", lambda m: m["sha256"].update({"../other": "0"}))
    with pytest.raises(EvidenceError, match="missing from the bundle"):
        verify(folder)


def test_a_later_format_is_named(folder):
    edit_json(folder / "manifest.json", lambda manifest: manifest.update(version=3, novelty=1))
    with pytest.raises(EvidenceError, match="version 3"):
        verify(folder)


def test_a_used_folder_is_never_overwritten(folder):
    with pytest.raises(EvidenceError, match="not empty"):
        write_comparison(folder)
    assert verify(folder).valid


def test_an_interrupted_comparison_keeps_its_finished_runs(tmp_path):
    def interrupt(number, run):
        if number == 9:
            raise KeyboardInterrupt
        return run

    with pytest.raises(KeyboardInterrupt):
        write_comparison(tmp_path, interrupt)
    summary = verify(tmp_path)
    assert len(list(tmp_path.glob("runs/*"))) == 9 and summary.findings[0].pairs == 3
    assert not summary.valid and "unfinished" in summary.problems[0]


def test_a_full_disk_keeps_the_last_state(tmp_path, monkeypatch):
    write = Path.write_bytes

    def fail_on_the_manifest(path, content):
        if b'"runs/004.json"' in content:
            raise OSError(28, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fail_on_the_manifest)
    with pytest.raises(EvidenceError, match="No space left"):
        write_comparison(tmp_path)
    assert "stop before B, pair 2" in verify(tmp_path).problems[0]


def test_a_failed_run_is_kept_with_its_log(tmp_path):
    write_comparison(tmp_path, lambda n, run: replace(run, error="crash") if n == 3 else run)
    assert "failed: crash" in verify(tmp_path).problems[0]
    assert (tmp_path / "logs/003.txt").exists()


ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 1, 10**15, 10**400, 0.0, -1.5, 1e308, 1e-320, "", "A", "\n", [], [[]], {}]
)


@pytest.mark.parametrize("name", ["plan.json", "runs/001.json", "runs/004.json", "summary.json"])
@settings(max_examples=25, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_a_damaged_bundle_gets_one_line_or_the_same_summary(pristine, folder, name, data):
    parent = document = json.loads((pristine / name).read_text())
    while True:
        key = data.draw(
            st.sampled_from(list(parent if type(parent) is dict else range(len(parent))))
        )
        if not (parent[key] and type(parent[key]) in (dict, list) and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    parent[key] = data.draw(ODD_VALUES)
    (folder / name).write_text(json.dumps(document))
    rehash(folder)
    try:
        summary = verify(folder)
    except EvidenceError as error:
        assert "\n" not in str(error)
    else:
        assert [f.verdict for f in summary.findings].count("worse") == 4


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[" * 100_000, b"[]", b'{"format": 1}'])
@pytest.mark.parametrize("name", ["manifest.json", "plan.json"])
def test_unreadable_json_is_reported(folder, name, content):
    (folder / name).write_bytes(content)
    if name != "manifest.json":
        rehash(folder)
    with pytest.raises(EvidenceError, match="damaged"):
        verify(folder)


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("read /home/ana/models/a.gguf", "read ~/models/a.gguf"),
        ("C:\\Users\\ana\\a.gguf", "~\\a.gguf"),
        ("http://ana:pw@host:1/v1", "http://[removed]@host:1/v1"),
        ("--a-key 'two words' --max-tokens 5", "--a-key [removed] --max-tokens 5"),
        (
            "HF_TOKEN=abc Authorization: Bearer xyz",
            "HF_TOKEN=[removed] Authorization: Bearer [removed]",
        ),
        ("used hf_" + "x" * 30, "used [removed]"),
        ("said swordfish42", "said [removed]"),
        ("first token after 3 s; max_tokens=5", "first token after 3 s; max_tokens=5"),
    ],
)
def test_home_paths_and_secrets_are_removed(monkeypatch, text, published):
    monkeypatch.setenv("SOME_PASSWORD", "swordfish42")
    assert scrub(text) == published


def test_foreign_text_stays_inside_its_code_span():
    assert code("a`` [x](y)\n# b\x1b") == "``` a`` [x](y) # b ```"


@pytest.mark.parametrize("manifest", PUBLISHED, ids=lambda path: path.parent.name)
def test_the_published_evidence_verifies(manifest):
    assert verify(manifest.parent).valid
