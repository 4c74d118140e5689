"""No report holds the folders above a project."""

import io
import json
import zipfile

import pytest

import analyze
from analyze.names.paths import ShortPaths, with_short_paths
from analyze.render.flame.picture import svg
from analyze.render.flame.stacks import folded
from analyze.render.formats import Style, render
from analyze.run.destination import FORMATS
from tests.builders import TraceBuilder, by


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/home/alice/secret/train.py(10): forward", "train.py(10): forward"),
        ("/home/alice/train.py(10): <module>", "train.py(10): <module>"),
        ("/Users/alice/Box (A, B)/it's/train.py(1): f", "train.py(1): f"),
        (r"C:\Users\Alice Smith\secret\train.py(1): f", "train.py(1): f"),
        (r"\\server\share\alice\train.py(1): f", "train.py(1): f"),
        ("/lustre/fs1/team/alice/run/train.py(1): f", "train.py(1): f"),
        ("home/alice/secret/train.py(1): f", "train.py(1): f"),
        ("../../alice/secret/train.py(1): f", "train.py(1): f"),
        ("/home/alice/.venv/lib/python3.11/site-packages/peft/lora/layer.py(7): f", "peft/lora/layer.py(7): f"),
        (r"C:\Users\alice\env\Lib\site-packages\peft\layer.py(7): f", "peft/layer.py(7): f"),
        ("/home/alice/conda/lib/python3.12/json/decoder.py(3): decode", "json/decoder.py(3): decode"),
        ("/tmp/torchinductor_alice/ob/cob.py(132): call", "torchinductor/ob/cob.py(132): call"),
        ("torchinductor_alice/ob/cob.py(132): call", "torchinductor/ob/cob.py(132): call"),
        ("cache at /tmp/torchinductor_alice", "cache at torchinductor"),
        ("copy /home/alice/a.pt to out/b.pt", "copy a.pt to out/b.pt"),
        ("save:/scratch/alice/run/step_5", "save:step_5"),
        ("load/home/alice/data/x.bin", "loadx.bin"),
        ("file:///home/alice/data/x.bin", "x.bin"),
        ("~alice/data/x.bin", "x.bin"),
        ("cd /home/alice", "cd ~"),
        ("cd /scratch/alice/", "cd ~"),
        (r"cd C:\Users\Alice Smith", "cd ~"),
        ('File "/Users/alice/My Project/net.py", line 3', 'File "net.py", line 3'),
        (r'["C:\\Users\\alice\\data\\x.bin"]', '["x.bin"]'),
        ("/home/alice/bin:/home/alice/lib", "bin:lib"),
        ("kernel<(lambda at /home/alice/ops/add.cu:12:3)>", "kernel<(lambda at add.cu:12:3)>"),
    ],
)
def test_a_path_keeps_what_names_its_file(text, short):
    assert with_short_paths(text) == short


@pytest.mark.parametrize(
    "text",
    [
        "torch/nn/modules/module.py(1750): _call_impl",
        "users/models.py(3): f",
        "module/mlp/layers.0.mlp",
        "/model/layers.0/self_attn.q_proj",
        "POST /v1/chat/completions",
        "see https://pytorch.org/docs/stable/notes.txt",
        "forward/backward 1/2 a / b",
        "k</script><b>x</b>",
        "/",
    ],
)
def test_other_text_stays(text):
    assert with_short_paths(text) == text


@pytest.mark.parametrize(
    "paths",
    [
        {"/home/alice/work/secret/train.py": "train.py", "/home/alice/work/secret/models/net.py": "models/net.py"},
        {"/data/alice/secret/a/utils.py": "a/utils.py", "/data/alice/secret/b/utils.py": "b/utils.py"},
        {"/home/alice/run.py": "run.py", "/home/alice/secret/net.py": "net.py", "/home/bob/net.py": "net.py"},
        {"/home/alice/a.py": "a.py", "/mnt/nfs/team/b.py": "b.py", "/mnt/nfs/team/alice/c.py": "c.py"},
    ],
)
def test_a_project_begins_where_the_trace_shows_files_or_folders(paths):
    known = ShortPaths(paths)
    assert {path: known.shortened(path) for path in paths} == paths


def job():
    facts = {"format": 1, "label": "/home/alice/runs/a", "user": {"data": ["/Users/alice/x.bin"], "/home/alice": 1}}
    trace = TraceBuilder(kinetoscope=facts)
    trace.event("/home/alice/tool.py", "unknown", 0, 1)
    with (
        trace.inside("/home/alice/secret/train.py(10): main", "python_function"),
        trace.inside("/home/alice/secret/models/net.py(5): forward", "python_function"),
        trace.inside("/tmp/torchinductor_alice/ob/cob.py(1): call", "python_function"),
    ):
        for shard in ("/home/alice/x.bin", r"C:\Users\alice\x.bin"):
            with trace.inside(f"load {shard}"):
                trace.run("op at /home/alice/op.py", "add<(lambda at /home/alice/ops/add.cu:12:3)>")
    return trace


def unpacked(content):
    if not content.startswith(b"PK"):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as book:
        return b"".join(map(book.read, book.namelist()))


def test_no_report_holds_a_users_name(tmp_path):
    homes = [tmp_path / "home" / name for name in ("alice", "alice2")]
    for rank, home in enumerate(homes):
        home.mkdir(parents=True)
        trace = job()
        trace.header["distributedInfo"] = {"rank": rank}
        trace.write(home / "trace.json")
    (homes[0] / "cut.json").write_text('{"traceEvents": [')
    one, other = (analyze.load(home / "trace.json") for home in homes)
    results = one, one.whatif(gpu={"all": 0.5}), analyze.diff(one, other), analyze.ranks(homes[0])
    outputs = [draw(one._report, "gpu") for draw in (folded, svg)]
    for result in results:
        outputs += [unpacked(render(result._report, None, form, Style())) for form in FORMATS]
        outputs += [result.table(name).write_json().encode() for name in result.tables]
    assert [text[:200] for text in outputs if b"alice" in text or b"secret" in text] == []
    assert b"train.py(10): main;models/net.py(5): forward;torchinductor/ob/cob.py(1): call" in outputs[0]
    assert by(one, "facts", "fact", "text")["user.data"] == '["x.bin"]'
    assert results[2].summary["base"] != results[2].summary["new"]


def test_names_that_differ_only_in_their_folders_are_one_row(tmp_path):
    assert job().load(tmp_path).table("ranges").select("range", "calls").rows() == [("load x.bin", 2)]


def test_merge_still_labels_a_kernel_with_a_path_in_its_name(tmp_path, run_analyze):
    run_analyze("merge", job().write(tmp_path / "t.json"), "-o", tmp_path / "merged.json")
    events = json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
    assert [event["args"].get("step") for event in events if event["cat"] == "kernel"] == [0, 0]
