from support.conversation import user
from support.viewer import visitor

HOSTILE = "<script>alert(1)</script>"


def test_the_page_lists_preservations_and_previews_a_sweep_without_erasing(ledger, clock):
    for id in ("kept", "stale"):
        ledger.create(id, user=HOSTILE).append(user("Hello"))
    ledger.acting_as(HOSTILE).preserve(session_id="kept", reason=f"case 17 {HOSTILE}")
    ledger.release(ledger.preserve(user=HOSTILE, reason="case 16").id, reason=HOSTILE)
    clock.advance(100 * 86_400)
    with visitor(ledger) as client:
        page = client.get("/retention?days=90").text
        assert all(s in page for s in ("case 17", "Released", "Kept: preserved", "erase 2 events"))
        assert HOSTILE not in page and ledger.exists("stale")
        session = client.get("/sessions/kept").text
        assert "case 17" in session and HOSTILE not in session
        assert "Preserved" not in client.get("/sessions/stale").text
        assert client.get("/retention?days=0").status_code == 400
    assert "case 17" not in ledger.html("kept")
    with visitor(ledger.for_user(HOSTILE)) as client:
        for path in ("/retention", "/sessions/kept"):
            assert (page := client.get(path)).status_code == 200 and "case 1" not in page.text
