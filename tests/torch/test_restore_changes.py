"""After a change to a program, its saved frames must not give the old answer."""

import pytest
from support.changes import CHANGES
from support.checks import sweep
from support.fresh import write_program

CASES = [(kind, name) for kind, changes in CHANGES.items() for name in changes]


@pytest.mark.parametrize(("kind", "name"), list(sweep(CASES, 40, lambda kind, name: kind)))
def test_change(run, tmp_path, kind, name):
    change = CHANGES[kind][name]
    write_program(tmp_path, change.program, helper=change.helper)
    before, first, second = run(eager=True), run(), run()
    assert first.agrees_with(before) and second.agrees_with(before)
    if change.is_saved:
        assert second.stats["frames_traced"] == 0 < second.stats["frames_restored"], (
            first.log + second.log
        )

    if change.edit:
        texts = (text.replace(*change.edit) for text in (change.program, change.helper))
        write_program(tmp_path, next(texts), helper=next(texts))
    after = run(eager=True, first=change.first, then=change.then)
    assert not after.agrees_with(before), "the change makes no difference"
    third = run(first=change.first, then=change.then)
    assert third.agrees_with(after), third.log
