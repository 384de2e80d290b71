from deploykit.formats.catalog import explanations, rules_page
from deploykit.rules.rulebook.rule import all_rules
from tests.support.commands import assert_exits, invoke
from tests.support.models import ROOT


def test_the_docs_page_is_what_the_rules_say():
    assert (ROOT / "docs" / "rules.md").read_text() == rules_page(), "run `make docs`"


def test_codes_are_unique_and_say_whether_a_rule_rewrites():
    assert len({it.code for it in explanations()}) == len(explanations())
    assert all(
        bool(rule.match or rule.planned) == rule.explanation.code.startswith("DK1")
        for rule in all_rules()
    )


def test_every_rewrite_has_a_test_of_equivalence():
    tests = "".join(path.read_text() for path in (ROOT / "tests" / "rules").glob("*.py"))
    assert [
        rule.name for rule in all_rules() if rule.match and f'"{rule.name}",' not in tests
    ] == []


def test_explain_takes_a_code_or_a_name():
    assert (
        "25 taps"
        in invoke("explain", "dk101").output
        == invoke("explain", "large-depthwise").output
    )
    assert "DK201" in invoke("explain").output
    assert_exits(invoke("explain", "group-nrom"), 2, "Did you mean DK102")
