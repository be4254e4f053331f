"""Checks that the sweep and its page cover the installed diffusers. These run with the gate."""

from sweep import page
from sweep.cases import all_cases


def test_each_pipeline_class_of_diffusers_has_one_verdict():
    names = [case.name for case in all_cases()]
    assert sorted(names) == sorted(page.exported_names())


def test_the_page_is_up_to_date():
    assert page.PAGE.read_text() == page.page(), "Run `ci/sweep --page`."
