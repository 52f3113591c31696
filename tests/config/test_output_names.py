"""Settings that change a table or a figure also change the names of its files."""

import shutil
from pathlib import Path

import pytest

from cale_bench.config import output_names
from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.config.registry import SearchPath
from cale_bench.runner.pipeline import plan_grids

TABLE_YAML = "dataset: demo\nrows: [{label: Plain}]\ncolumns: [{label: EM, metric: em}]\n"


@pytest.fixture
def name_factory(tiny_model_directory, tmp_path, monkeypatch):
    """A function that returns the file stem of table=cale1 for space-separated `settings`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").symlink_to(tiny_model_directory)

    def get_output_name(settings="", config_dir=None):
        overrides = {"model": "tiny"} | dict(pair.split("=", 1) for pair in settings.split())
        composer = Composer({"dataset": "demo"} | overrides, SearchPath(config_dir))
        return output_names.get_output_name("cale1", overrides, plan_grids(build_grids(composer)), composer)

    return get_output_name


def list_stems(directory):
    return sorted({path.stem for path in directory.iterdir()})


def test_name_lists_settings_that_affect_content(name_factory):
    assert name_factory() == name_factory("out=runs batch_tokens=64 results=shown") == "cale1_tiny"
    assert name_factory("seed=1 limit=4") == "cale1_tiny_limit=4_seed=1"
    assert name_factory("limit=4 label=mine") == "cale1_mine"


def test_name_includes_data_dir_setting_but_not_its_environment_variable(name_factory, monkeypatch):
    monkeypatch.setenv("CALE_BENCH_DATA", "sample")
    assert name_factory() == "cale1_tiny"
    assert name_factory("data_dir=sample") == "cale1_tiny_data_dir=sample"


def test_name_includes_dtype_if_device_changes_it(name_factory, monkeypatch):
    monkeypatch.setattr("cale_bench.engine.checkpoint.select_default_dtype", lambda device: "float32")
    monkeypatch.setattr(output_names, "select_default_dtype", lambda device: "float32")
    assert name_factory("device=cpu") == "cale1_tiny"
    monkeypatch.setattr(output_names, "select_default_dtype", lambda device: "bfloat16")
    assert name_factory("device=cpu") == "cale1_tiny_model.dtype=float32"


def test_models_with_same_base_name_get_different_names(
    name_factory, tiny_model_directory, tmp_path, monkeypatch
):
    for parent in "a", "b":
        shutil.copytree(tiny_model_directory, tmp_path / parent / "tiny")
    assert name_factory("model=a/tiny") != name_factory("model=b/tiny")
    names = []
    for parent in "a", "b", "a":
        monkeypatch.chdir(tmp_path / parent)
        names.append(name_factory(f"results={tmp_path / 'shared'}"))
    assert names[0] == names[2] != names[1]


def test_name_depends_on_settings_and_path_of_user_method_file(name_factory, tmp_path):
    def get_method_output_name(directory_name, text):
        path = tmp_path / directory_name / "method/strong.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"defaults: [cale_a, _self_]\n{text}\n")
        return name_factory("method=strong", tmp_path / directory_name)

    name = get_method_output_name("a", "alpha: 8")
    assert get_method_output_name("a", "alpha: 8  # a comment") == name
    assert len({name, get_method_output_name("a", "alpha: 9"), get_method_output_name("b", "alpha: 8")}) == 3
    assert name_factory(config_dir=tmp_path / "a") == "cale1_tiny"


def test_name_has_byte_limit_and_no_credentials(name_factory):
    Path("quiz.csv").write_text("question,answer\nWhere?,Oslo\n")
    assert len(name_factory(f"dataset=quiz.csv dataset.system={'答' * 30}").encode()) <= 80
    assert "Secret" not in name_factory("data_dir=http:/me:Secret@127.0.0.1/data")


@pytest.mark.slow
def test_figure_setting_changes_only_name_of_its_figure(chat_cli, tmp_path):
    settings = "figure=tradeoff,dco_heads", "method=dco", "limit=2", "dataset.max_new_tokens=1"
    chat_cli(*settings)
    default_files = {path: path.read_bytes() for path in tmp_path.glob("results/figures/tradeoff*")}
    chat_cli(*settings, "figure.closed_book=nq_open")
    stems = list_stems(tmp_path / "results/figures")
    assert [stem.partition("_")[0] for stem in stems] == ["dco", "tradeoff", "tradeoff"]
    assert list_stems(tmp_path / "runs/figures") == stems
    assert {path: path.read_bytes() for path in default_files} == default_files


@pytest.mark.slow
def test_name_depends_on_user_figure_file(tiny_cli, tmp_path):
    path = tmp_path / "mine/figure/curve.yaml"
    path.parent.mkdir(parents=True)
    for limit in 2, 3:
        path.write_text(
            f"{SearchPath().list_config_files('figure')['cale_fig3'].read_text()}limit: {limit}\n"
        )
        tiny_cli("figure=curve", "--config-dir", "mine")
    assert len(list_stems(tmp_path / "results/figures")) == 2


@pytest.mark.slow
def test_name_depends_on_user_table_file_and_published_setting(cli, tiny_model_directory, tmp_path):
    def build_table(limit, *settings):
        (tmp_path / "mine.yaml").write_text(f"{TABLE_YAML}limit: {limit}\n")
        cli("table=mine.yaml", f"model={tiny_model_directory}", "out=runs", *settings)
        return list_stems(tmp_path / "results/tables")

    (stem,) = build_table(2)
    assert build_table(2) == [stem]
    assert build_table(2, "published=true") == [stem, f"{stem}_published"]
    assert len(build_table(3)) == 3
    assert len(list_stems(tmp_path / "runs/tables")) == 2


@pytest.mark.slow
def test_name_depends_on_environment_variable_in_table_file(cli, tiny_model_directory, tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(TABLE_YAML + "limit: ${oc.env:ROWS}\n")
    for row_count in "1", "2", "1":
        monkeypatch.setenv("ROWS", row_count)
        cli("table=mine.yaml", f"model={tiny_model_directory}")
    assert len(list_stems(tmp_path / "results/tables")) == 2
