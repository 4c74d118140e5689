import json
import sys
from types import ModuleType, SimpleNamespace

import pytest

import capture
from capture.lines.project import Project


@pytest.fixture
def path_of(tmp_path, monkeypatch):
    """Makes the files, and runs `script` from a home that is a repository."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".git").mkdir()

    def path_of(file, module, script="work/train.py", others=(), main=None):
        for name in (file, script, *others):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        running = SimpleNamespace(__file__=str(tmp_path / script), __spec__=main and SimpleNamespace(name=main))
        monkeypatch.setitem(sys.modules, "__main__", running)
        return Project().path_of(str(tmp_path / file), module)

    return path_of


def test_paths_start_at_the_scripts_folder(path_of):
    assert path_of("work/train.py", "__main__") == "train.py"
    assert path_of("work/net/blocks.py", "net.blocks") == "net/blocks.py"


def test_or_at_the_top_of_its_project(path_of):
    project = {"script": "work/scripts/train.py", "others": ["work/pyproject.toml"]}
    assert path_of("work/scripts/train.py", "__main__", **project) == "scripts/train.py"
    assert path_of("work/src/net/__init__.py", "net", **project) == "src/net/__init__.py"


def test_a_module_that_is_run_keeps_its_package(path_of):
    assert path_of("work/net/train.py", "__main__", "work/net/train.py", main="net.train") == "net/train.py"


def test_code_outside_the_project_shows_no_folder_above_its_package(path_of):
    assert path_of("secret/tools/io/read.py", "tools.io.read") == "tools/io/read.py"
    assert path_of("secret/deep/helper.py", "helper", script="train.py") == "helper.py"


@pytest.mark.parametrize(
    ("file", "module"),
    [
        ("work/.venv/lib/python3.12/site-packages/rare/core.py", "rare.core"),
        ("work/.venv/bin/torchrun", "__main__"),
        ("work/target/rare/core.py", "rare.core"),
        ("work/pytorch/torch/nn/functional.py", "torch.nn.functional"),
        ("work/hub/modules/transformers_modules/a/model.py", "transformers_modules.a.model"),
        (f"work/cache/ab/c{'ab' * 25}c.py", "kernel"),
    ],
)
def test_libraries_inside_the_project(path_of, file, module):
    assert path_of(file, module, others=["work/target/rare-1.0.dist-info/RECORD"]) is None


def test_the_standard_library_capture_and_generated_code():
    files = {"json": json.__file__, "capture": capture.__file__, "fx": "<eval_with_key>.3", "odd": "a\0" * 300}
    assert [Project().path_of(file, module) for module, file in files.items()] == [None] * 4


def test_the_users_package_may_have_a_librarys_name(path_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", package := ModuleType("datasets"))
    assert path_of("work/datasets/coco.py", "datasets.coco") == "datasets/coco.py"
    package.__version__ = "4.0"
    assert path_of("work/datasets/coco.py", "datasets.coco") is None
