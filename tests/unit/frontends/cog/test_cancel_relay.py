import json

from engine.frontends.cog.cancel_relay import MAY_BE_LATE, REPEAT_FOR, Cancels


def frame(kind, slot):
    data = json.dumps({"type": kind, "slot": slot}).encode()
    return len(data).to_bytes(4, "big") + data


def test_a_cancel_is_repeated_until_its_slot_is_idle():
    cancels = Cancels()
    for slot in "ab":
        cancels.observe(frame("cancel", slot), 0)
    cancels.observe(frame("idle", "a"), 0.01)
    assert cancels.due(0.02) == [frame("cancel", "b")]
    assert cancels.due(REPEAT_FOR) == []


def test_a_cancel_for_a_prediction_that_has_just_ended_is_not_repeated():
    cancels = Cancels()
    cancels.observe(frame("idle", "a"), 5)
    cancels.observe(frame("cancel", "a"), 5 + MAY_BE_LATE / 2)
    assert cancels.due(5 + MAY_BE_LATE) == []
    cancels.observe(frame("cancel", "a"), 6)
    assert cancels.due(6) == [frame("cancel", "a")]
