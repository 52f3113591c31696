"""What the cache key of a user's component covers, and that it is stable otherwise."""

import importlib
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

import cale_bench
from cale_bench import BenchError, Method
from cale_bench.config import plugins
from cale_bench.core.component import compute_fingerprint
from cale_bench.tasks.user.file_task import UserFile
from cale_bench.utils import hashing
from cale_bench.utils.hashing import compute_digest, compute_file_digest
from cale_bench.versioning import fingerprints, setting_files
from cale_bench.versioning.snapshot import ignore_state_changes
from cale_bench.workers import serialization

COMPONENT_TEMPLATE = """\
from dataclasses import dataclass, field
from cale_bench import Edit, Method, Site
{header}

@dataclass(frozen=True, kw_only=True)
class Mine(Method):
    path: str = ""
    log: str = field(default="", metadata={{"hash_content": False}})

    def edit(self, model):
        {body}
"""
SHIFT_STATEMENT = "return Edit({(Site.BLOCK_OUTPUT, 1): lambda hidden, state: hidden + offset})"
HELPER_SOURCE = """\
import enum, functools, logging, os, re, threading
from dataclasses import dataclass
import numpy as np

@dataclass
class Config:
    gain: float = 1.0

class Mode(enum.Enum):
    FAST = 1

class Table:
    SIZE = 3

NUMBER, TEXT = 1.0, "a"
LIST = [1, 2]
DICT = {"a": [1]}
SET = {"alpha", "beta", "gamma", "delta"}
LENGTHS = {word: len(word) for word in SET}
ARRAY = np.zeros(5000)
CONFIG = Config()
ENVIRONMENT = os.environ.get("TEST_GAIN")
OTHERS = Mode.FAST, re.compile("a+"), threading.Lock(), object(), lambda word: word in {"x", "y", "z"}
LOGGER = logging.getLogger(__name__)
CACHE = {}
CACHE_CYCLE = [CACHE]
CACHE_CYCLE.append(CACHE_CYCLE)

def list_globals():
    return LENGTHS, ARRAY, CONFIG, ENVIRONMENT, OTHERS, LOGGER, np

def scale(value, factor=2):
    return factor * value

@functools.cache
def read_number(path):
    with open(path) as file:
        return float(file.read())
"""
ROWS = [{"question": "Who?", "context": "Ann did.", "answer": "Ann"}]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    unload_modules(tmp_path)


def unload_modules(directory):
    for name, module in list(sys.modules.items()):
        if name == "pkg" or str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(directory)):
            del sys.modules[name]
    plugins.unload_modules()


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def write_component(header="", body="return Edit()", path="mine.py"):
    write_files({path: COMPONENT_TEMPLATE.format(header=header, body=body)})


def create_component(module_name="mine", **settings):
    return importlib.import_module(module_name).Mine(**settings)


def compute_key(component):
    """Return the key in a new command of this process."""
    plugins.unload_modules()
    return compute_fingerprint(component)


def compute_fresh_key(module_name="mine"):
    """Return the key after the user's modules are imported again, as in a new process."""
    unload_modules(Path.cwd())
    return compute_key(create_component(module_name))


def run_evaluation(model, method, **options):
    """Return the directory of the stored run of `method`."""
    settings = {"model.dtype": "float32", "dataset.max_new_tokens": 2} | options.pop("settings", {})
    table = cale_bench.evaluate(model, ROWS, method, settings=settings, **options)
    return Path(table.folder.iloc[-1]).resolve()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "body", "edited_path"),
    [
        ("import helper", "pass", "helper.py"),
        ("from helper import GAIN", "pass", "helper.py"),
        ("from helper import *", "pass", "leaf.py"),
        ("", "import helper", "leaf.py"),
        ("import importlib", "importlib.import_module('helper')", "helper.py"),
        ("from importlib import import_module", "import_module('.sibling', __package__)", "pkg/sibling.py"),
        ("from . import sibling", "pass", "pkg/sibling.py"),
        ("", "from .sub.deep import GAIN", "pkg/sub/__init__.py"),
        ("", "from .sub import deep", "pkg/sibling.py"),
        ("", "pass", "pkg/__init__.py"),
    ],
)
def test_editing_imported_module_changes_key(header, body, edited_path):
    write_files(
        dict.fromkeys(["pkg/__init__.py", "pkg/sub/__init__.py", "pkg/sibling.py", "unused.py"], "")
        | {"helper.py": "import leaf\nGAIN = 1\n", "leaf.py": "import helper\n"}
        | {"pkg/sub/deep.py": "from .. import sibling\nGAIN = 1\n"}
    )
    write_component(header, body, "pkg/mine.py")
    key = compute_fresh_key("pkg.mine")
    write_files({"unused.py": "GAIN = 2\n"})
    assert compute_fresh_key("pkg.mine") == key
    write_files({edited_path: Path(edited_path).read_text() + "GAIN = 2\n"})
    assert compute_fresh_key("pkg.mine") != key


def test_key_of_installed_component_covers_only_its_package(monkeypatch):
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    write_files({f"site-packages/{name}.py": "" for name in ("plugin/__init__", "plugin/util", "library")})
    write_component("import library\nfrom . import util", path="site-packages/plugin/mine.py")
    key = compute_fresh_key("plugin.mine")
    write_files({"site-packages/library.py": "GAIN = 2\n"})
    assert compute_fresh_key("plugin.mine") == key
    write_files({"site-packages/plugin/util.py": "GAIN = 2\n"})
    assert compute_fresh_key("plugin.mine") != key


def test_computing_key_executes_no_module():
    script = "open('trained', 'w').close()\n"
    write_files({"pkg/__init__.py": script, "pkg/sub/train.py": script + "import leaf", "leaf.py": script})
    write_component("def rebuild():\n    from pkg.sub import train")
    key = compute_fresh_key()
    serialization.deserialize_task(serialization.serialize_task(create_component()))
    write_files({"leaf.py": script + "GAIN = 2"})
    assert compute_fresh_key() != key and not Path("trained").exists()


@pytest.mark.parametrize("import_order", [("mine", "helper"), ("helper", "mine")])
@pytest.mark.parametrize("statement", ["NUMBER = 2.0", "ARRAY = ARRAY + 1"])
def test_preloaded_lazy_module_changes_key_only_if_modified(import_order, statement):
    write_files({"helper.py": HELPER_SOURCE})
    write_component(body="import helper")
    key = compute_fresh_key()
    for code in "", statement:
        unload_modules(Path.cwd())
        modules = {name: importlib.import_module(name) for name in import_order}
        exec(code, vars(modules["helper"]))
        assert (compute_key(create_component()) != key) == bool(code)


def test_run_imports_lazy_source_that_was_hashed():
    write_files({"helper.py": HELPER_SOURCE})
    write_component(body="import helper; helper.CACHE['key'] = 1; return helper.NUMBER")
    component = create_component()
    key = compute_key(component)
    write_files({"helper.py": HELPER_SOURCE + "NUMBER = 2.0"})
    with ignore_state_changes():
        assert component.edit(None) == 1
    write_files({"helper.py": HELPER_SOURCE})
    assert compute_key(component) == key
    write_files({"helper.py": HELPER_SOURCE + "NUMBER = 2.0"})
    assert compute_key(component) != key and component.edit(None) == 2


def test_key_covers_module_named_by_setting():
    write_component("import importlib", "importlib.import_module(self.path)")
    keys = set()
    for gain in 1, 2, 2:
        write_files({"helper.py": f"GAIN = {gain}"})
        keys.add(compute_key(create_component(path="helper")))
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("footer", "body", "is_stable"),
    [
        ("", "TOKEN = 1; return TOKEN", True),
        ("", "return helper.TOKEN", False),
        ("", "return ALIAS", False),
        ("", "return getattr(helper, self.path)", False),
        ("__cale_bench_ignore__ = ['TOKEN']", "return helper.TOKEN", True),
    ],
)
def test_key_covers_only_referenced_computed_globals(footer, body, is_stable):
    write_files({"helper.py": f"import os\nTOKEN = os.urandom(8)\n{footer}"})
    header = "import helper"
    if "ALIAS" in body:
        header += "\nfrom helper import TOKEN as ALIAS"
    write_component(header, body)
    assert (compute_fresh_key() == compute_fresh_key()) == is_stable
    serialized_task = serialization.serialize_task(create_component())
    unload_modules(Path.cwd())
    if is_stable:
        serialization.deserialize_task(serialized_task)
    else:
        with pytest.raises(BenchError, match=r'__cale_bench_ignore__ = \["TOKEN"\]'):
            serialization.deserialize_task(serialized_task)


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["mine", "helper", "lazy"])
@pytest.mark.parametrize(
    "statement",
    [
        "NUMBER = 2.0",
        "NUMBER = 1",
        "TEXT = 'b'",
        "del TEXT",
        "LIST.reverse()",
        "DICT['a'].append(2)",
        "SET.remove('beta')",
        "ARRAY[2500] = 1",
        "CONFIG.gain = 2.0",
        "Table.SIZE = 4",
        "scale = lambda value: value",
        "scale.__defaults__ = (3,)",
        "np = os",
    ],
)
def test_changing_module_global_changes_key(module_name, statement):
    write_files({"helper.py": HELPER_SOURCE, "lazy.py": HELPER_SOURCE})
    write_component(HELPER_SOURCE if module_name == "mine" else "import helper", "import lazy")
    component = create_component()
    key = compute_key(component)
    exec(statement, vars(importlib.import_module(module_name)))
    assert compute_fingerprint(component) == key  # within the same command
    assert compute_key(component) != key


def test_tensors_class_attributes_and_patched_methods_change_key(monkeypatch):
    write_component(
        "import torch\nVECTOR = torch.zeros(4, 6, dtype=torch.bfloat16).T\nSCALAR = torch.ones(())",
        "return VECTOR, SCALAR",
    )
    component = create_component()
    module = sys.modules["mine"]
    keys = [compute_key(component)]
    module.VECTOR[1, 2] = 1
    keys.append(compute_key(component))
    module.SCALAR = torch.zeros(())
    keys.append(compute_key(component))
    for name, value in ("gain", 2), ("edit", Method.edit):
        monkeypatch.setattr(module.Mine, name, value, raising=False)
        keys.append(compute_key(component))
    assert len(set(keys)) == 5


def test_key_covers_environment_variables_of_lazy_module(monkeypatch):
    write_files({"helper.py": HELPER_SOURCE})
    write_component(body="import helper")
    key = compute_fresh_key()
    monkeypatch.setenv("TEST_GAIN", "2")
    assert compute_fresh_key() != key


def test_key_of_self_contained_component_depends_only_on_file_and_settings():
    header = (
        "import logging, torch\nfrom math import pi\nGAIN, NAMES = -1.5, {'a': (1, 2)}\n"
        "LOGGER = logging.getLogger(__name__)\n@torch.no_grad()\ndef scale(value, factor=2): return value"
    )
    write_component(header)
    component = create_component(path="no such file")
    expected = compute_digest(
        [("Mine", compute_file_digest(Path("mine.py"))), ("Method", 1)], asdict(component)
    )
    assert compute_key(component) == expected
    sys.modules["mine"].GAIN = 2
    assert compute_key(component) != expected
    sys.modules["mine"].GAIN = -1.5
    assert compute_key(component) == expected


@pytest.mark.slow
def test_key_is_stable_across_processes(tmp_path):
    write_files({"helper.py": HELPER_SOURCE, "other/empty": ""})
    write_component("from helper import CONFIG, OTHERS")
    script = (
        "import sys, mine\nfrom cale_bench.core.component import compute_fingerprint\n"
        "print(compute_fingerprint(mine.Mine()), 'torch' in sys.modules)"
    )
    for seed, directory in ("1", "."), ("2", "other"):
        environment = os.environ | {
            "PYTHONHASHSEED": seed,
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        }
        output = subprocess.check_output(
            [sys.executable, "-Bc", script], cwd=directory, env=environment, text=True
        )
        assert output.split() == [compute_fresh_key(), "False"]


def test_cache_filled_by_run_affects_key_only_after_another_change():
    write_files({"helper.py": HELPER_SOURCE})
    write_component("import helper")
    component = create_component()
    key = compute_key(component)
    helper = sys.modules["helper"]
    with ignore_state_changes():
        helper.CACHE["offset"] = helper.NUMBER
    assert compute_key(component) == key
    helper.NUMBER = 2.0
    key_with_stale_cache = compute_key(component)
    helper.CACHE.clear()
    assert len({key, key_with_stale_cache, compute_key(component)}) == 3


def test_stale_loaded_code_never_gets_key_of_edited_file():
    write_files({"helper.py": "def scale(value): return 1 * value\n"})
    write_component("from helper import scale", "return scale")
    component = create_component()
    write_files({"helper.py": "def scale(value): return 2 * value\n"})
    old_key = compute_key(component)
    importlib.reload(sys.modules["helper"])
    partly_reloaded_key = compute_key(component)
    importlib.reload(sys.modules["mine"])
    new_key = compute_key(create_component())
    assert len({old_key, partly_reloaded_key, new_key}) == 3
    assert compute_fresh_key() == new_key
    write_files({"helper.py": "def scale(value): return 1 * value\n"})
    assert compute_fresh_key() == old_key


@pytest.mark.parametrize(
    "value",
    [
        "data/a/v.txt",
        Path("data/a/v.txt"),
        ("x", "data/a/v.txt"),
        "data",
        "data/a/{name}.txt",
        "data/*/v.txt",
        "$TEST_DATA/v.txt",
        "data/a/v",
    ],
)
def test_overwriting_file_named_by_setting_changes_key(value, monkeypatch):
    monkeypatch.setenv("TEST_DATA", "data/a")
    write_files({"data/a/v.txt": "1"})
    write_component()
    component = create_component(path=value)
    key = compute_key(component)
    write_files({"data/a/v.txt": "1"})
    assert compute_key(component) == key
    write_files({"data/a/v.txt": "2"})
    assert compute_key(component) != key


def test_built_in_fields_excluded_fields_and_plain_text_are_not_hashed_as_files():
    write_files({"v.txt": "1"})
    write_component()
    texts = "a" * 5000, "a\0b", "~nobody-here", "", "{question}", "*"
    components = [UserFile(path="v.txt"), create_component(log="v.txt"), create_component(path=texts)]
    keys = list(map(compute_key, components))
    write_files({"v.txt": "2"})
    assert list(map(compute_key, components)) == keys


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("expression", ["'v.txt'", "Path('v.txt')", "Path(__file__).parent / 'v.txt'"])
def test_key_covers_file_named_by_constant(is_lazy, expression):
    write_files({"helper.py": f"from pathlib import Path\nVECTOR = {expression}", "v.txt": "1"})
    write_component("" if is_lazy else "import helper", "import helper; return helper.VECTOR")
    component = create_component()
    key = compute_key(component)
    with ignore_state_changes():
        component.edit(None)
    assert compute_key(component) == key
    write_files({"v.txt": "2"})
    assert key != compute_key(component) == compute_fresh_key()


@pytest.mark.parametrize(
    ("header", "body", "path"),
    [
        ("", "open(self.path, 'a')", "v.txt"),
        ("", "torch.save(model, self.path)", "v.txt"),
        ("", "print(self.path)", "steer.log"),
        ("STATS = 'v.txt'", "Path(STATS).write_text('')", ""),
        ("LOG_FILE = 'v.txt'", "print(LOG_FILE)", ""),
    ],
)
def test_output_file_is_not_hashed(header, body, path):
    write_component(header, body)
    component = create_component(path=path)
    key = compute_key(component)
    write_files({"v.txt": "1", "steer.log": "1"})
    assert compute_key(component) == key


@pytest.mark.slow
def test_store_inside_named_directory_is_not_hashed(tiny_model_directory):
    write_component()
    first_directory = run_evaluation(tiny_model_directory, create_component(path="."), out="runs")
    assert run_evaluation(tiny_model_directory, create_component(path="."), out="runs") == first_directory


def test_global_that_may_cache_overwritten_file_is_rejected():
    write_files({"v.txt": "1"})
    header = "import functools, pathlib\nCACHE = {}\nread = functools.cache(pathlib.Path.read_text)"
    write_component(header, "return CACHE.setdefault(self.path, read(pathlib.Path(self.path)))")
    component = create_component(path="v.txt")
    key = compute_key(component)
    with ignore_state_changes():
        component.edit(None)
    write_files({"v.txt": "1"})
    assert compute_key(component) == key
    write_files({"v.txt": "2"})
    for _ in range(2):
        with pytest.raises(BenchError, match=r"v\.txt changed, and mine\.CACHE"):
            compute_key(component)
    sys.modules["mine"].CACHE.clear()
    assert compute_key(component) != key and component.edit(None) == "2"


def test_tensor_is_hashed_once_per_command(record_calls):
    write_component("import torch\nUSED, UNUSED = torch.ones(2), torch.ones(3)", "return USED")
    component = create_component()
    hash_calls = record_calls(fingerprints, "_describe_tensor")
    with ignore_state_changes():
        key = compute_key(component)
    assert len(hash_calls) == 1
    sys.modules["mine"].USED.data.mul_(2)
    assert compute_key(component) != key


def test_large_file_is_read_once(record_calls):
    Path("large.bin").write_bytes(bytes(setting_files.SMALL_FILE_BYTES + 1))
    write_component()
    hash_calls = record_calls(hashing, "compute_file_digest")
    component = create_component(path="large.bin")
    assert compute_key(component) == compute_key(component) and len(hash_calls) == 1


def test_results_computed_after_overwrite_are_rejected():
    def generate_results():
        yield 1
        write_files({"v.txt": "22"})
        yield 2

    write_files({"v.txt": "1"})
    write_component()
    compute_key(create_component(path="v.txt"))
    results = setting_files.verify_results(generate_results())
    assert next(results) == 1
    with pytest.raises(BenchError, match=r"v\.txt, which a setting or constant names, changed"):
        next(results)


@pytest.mark.parametrize(
    ("files", "statement", "message"),
    [
        ({"helper.py": "GAIN = 2\n"}, "", "code of Mine changed .* helper was edited"),
        ({}, "GAIN = 2", "helper.GAIN has a different value"),
        ({"v.txt": "2"}, "", "v.txt, which a setting or constant names, changed"),
    ],
)
def test_deserialization_rejects_different_version(tmp_path, files, statement, message):
    write_files({"helper.py": "GAIN = 1\n", "v.txt": "1"})
    write_component(body="import helper")
    serialized_task = serialization.serialize_task(create_component(path="v.txt"))
    unload_modules(tmp_path)
    component = serialization.deserialize_task(serialized_task)
    assert component.path == "v.txt"
    exec(statement, vars(importlib.import_module("helper")))
    compute_key(component)
    serialized_task = serialization.serialize_task(component)
    write_files(files)
    unload_modules(tmp_path)
    with pytest.raises(BenchError, match=message):
        serialization.deserialize_task(serialized_task)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_evaluate_and_answer_detect_changes_in_config_directory(tiny_model_directory):
    write_files({"conf/helper.py": "OFFSET = 0\n", "conf/method/mine.yaml": "_target_: mine.Mine\n"})
    write_component(body=f"from helper import OFFSET as offset; {SHIFT_STATEMENT}", path="conf/mine.py")
    first_directory = run_evaluation(tiny_model_directory, "mine", config_dir="conf")
    cell = cale_bench.load_cell(first_directory, config_dir="conf")
    assert run_evaluation(tiny_model_directory, "mine", config_dir="conf") == first_directory
    assert len(cell.answer(ROWS)) == 1
    sys.modules["helper"].OFFSET = 3
    patched_directory = run_evaluation(tiny_model_directory, "mine", config_dir="conf")
    assert (
        first_directory
        != patched_directory
        == run_evaluation(tiny_model_directory, "mine", config_dir="conf")
    )
    write_files({"conf/helper.py": "OFFSET = 5\n"})
    assert run_evaluation(tiny_model_directory, "mine", config_dir="conf") not in (
        first_directory,
        patched_directory,
    )
    with pytest.warns(UserWarning, match="code of the method .* cannot be confirmed"):
        cale_bench.load_cell(first_directory, config_dir="conf")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_evaluate_and_answer_detect_changes_to_instance_dependencies(
    tiny_model_directory, tmp_path, monkeypatch
):
    write_files({"helper.py": HELPER_SOURCE, "v.txt": "0", "other/v.txt": "not a number"})
    write_component(
        "import helper", f"offset = helper.CACHE['last'] = helper.read_number(self.path); {SHIFT_STATEMENT}"
    )
    component = create_component(path="v.txt")
    helper = sys.modules["helper"]
    first_directory = run_evaluation(tiny_model_directory, component)
    assert run_evaluation(tiny_model_directory, replace(component)) == first_directory
    monkeypatch.chdir("other")
    cell = cale_bench.load_cell(first_directory, classes=[type(component)])
    helper.read_number.cache_clear()
    assert len(cell.answer(ROWS)) == 1 and Path.cwd().name == "other"
    monkeypatch.chdir(tmp_path)
    write_files({"v.txt": "3"})
    helper.CACHE.clear()
    with pytest.warns(UserWarning, match="cannot be confirmed"):
        cell.answer(ROWS)
    second_directory = run_evaluation(tiny_model_directory, component)
    assert second_directory != first_directory and helper.CACHE["last"] == 3
    write_files({"helper.py": HELPER_SOURCE + "NUMBER = 2\n"})
    with pytest.warns(UserWarning, match="helper changed on disk"):
        assert run_evaluation(tiny_model_directory, component) == second_directory


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"settings": {group: "x"}}, f"Pass it as the {group}= argument")
            for group in ("model", "dataset", "method", "decoder")
        ),
        ({"settings": {"limit": 2}, "limit": 3}, "limit is given twice"),
        ({"tokenizer": object()}, "tokenizer= is for a loaded model"),
    ],
)
def test_evaluate_rejects_argument_that_it_would_ignore(arguments, message):
    with pytest.raises(BenchError, match=message):
        cale_bench.evaluate("gpt2", "demo", **arguments)


@pytest.mark.slow
def test_command_stores_no_row_after_named_file_changes(tiny_cli):
    write_files({"conf/method/mine.yaml": "_target_: mine.Mine\npath: v.txt\n", "v.txt": "1"})
    body = "if Path('overwrite').exists(): Path('v.txt').write_text('22')\n        return Edit()"
    write_component("from pathlib import Path", body, "conf/mine.py")
    arguments = "--config-dir", "conf", "method=mine", "limit=2"
    Path("overwrite").touch()
    assert "changed after the command started" in tiny_cli(*arguments, status=2).err
    assert not any(path.read_text() for path in Path("runs").glob("*/*/mine*/samples.jsonl"))
    Path("overwrite").unlink()
    tiny_cli(*arguments)
    assert tiny_cli(*arguments).computed == 0
    write_files({"v.txt": "3"})
    assert tiny_cli(*arguments).computed == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_answer_warns_when_file_of_user_task_changes(tiny_model_directory):
    task = (
        "from dataclasses import dataclass\nfrom cale_bench.tasks.user.file_task import UserFile\n"
        "@dataclass(frozen=True, kw_only=True)\nclass Mine(UserFile):\n    glossary: str\n"
    )
    config = "_target_: mine.Mine\npath: q.csv\nglossary: g.txt\nmax_new_tokens: 2\n"
    write_files({"conf/mine.py": task, "conf/dataset/mine.yaml": config})
    write_files({"q.csv": "question,answer\nWho?,Ann\n", "g.txt": "1"})
    directory = cale_bench.evaluate(tiny_model_directory, "mine", config_dir="conf").folder[0]
    assert len(cale_bench.answer(directory, ROWS, config_dir="conf")) == 1
    write_files({"g.txt": "22"})
    with pytest.warns(UserWarning, match="the code of the dataset"):
        cale_bench.answer(directory, ROWS, config_dir="conf")
