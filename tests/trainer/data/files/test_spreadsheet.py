import pytest

from trainer.data.files import write_csv_cell


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "  =1", "\t1", "\r=1", "＝1"])
def test_a_formula_becomes_text(text):
    assert write_csv_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["", "a = b", "-1", "-0.5", "唐"])
def test_other_text_is_left_alone(text):
    assert write_csv_cell(text) == text
