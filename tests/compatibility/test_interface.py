from pathlib import Path

from tests.compatibility.interface import facts


def test_all_that_the_manual_of_a_release_showed_is_still_there():
    records = Path(__file__).parent.glob("interface-*.txt")
    promised = {fact for record in records for fact in record.read_text().splitlines()}
    assert promised
    assert sorted(promised - set(facts())) == []
