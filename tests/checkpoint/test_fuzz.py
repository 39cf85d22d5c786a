"""A short run of the fuzzer, in a process of its own because it caps the memory."""

from tests import children


def _fuzz():
    import fuzz

    return fuzz.run_cases(range(500))


def test_damaged_fixtures_load_or_are_refused():
    counts = children.call(_fuzz)
    assert counts["failed"] == 0 and counts["loaded"] > 100 and counts["refused"] > 100
