"""The CSV writer that reports and figures share."""

import pytest

from cale_bench.report.formats.csv_format import render_csv


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@name", " =1"])
def test_formula_text_is_escaped(text):
    assert render_csv([{"name": text, "value": -1 / 3}]) == f"name,value\n'{text},-0.333333\n"


def test_leading_columns_come_first_even_if_empty():
    assert render_csv([{"c": 1, "b": 2}, {"d": 3}], leading_columns=["a", "b"]) == "a,b,c,d\n,2,1,\n,,,3\n"
