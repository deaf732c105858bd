import pytest

from graft_common.errors import LaunchError
from graft_launcher.supervisor.crash_loop import CrashLoop


def test_pauses_grow_and_the_first_cause_is_the_last_word():
    loop = CrashLoop()
    assert [loop.backoff_after(f"cause {number}") for number in range(5)] == [0, 0.5, 1, 2, 4]
    with pytest.raises(LaunchError, match="first cause: cause 0"):
        loop.backoff_after("cause 5")


def test_progress_or_a_long_life_starts_the_count_again():
    now = 0
    loop = CrashLoop(lambda: now)
    loop.backoff_after("first")
    loop.note_progress()
    assert loop.backoff_after("after progress") == 0
    for lifetime, pause in [(59, 0.5), (60, 0)]:
        loop.note_started()
        now += lifetime
        assert loop.backoff_after("again") == pause
