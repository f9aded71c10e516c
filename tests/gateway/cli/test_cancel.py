"""`tidegate update --cancel` says what it did."""

from gateway.cli.client import UpdateSettings, update


def test_a_cancel_names_the_update_or_says_that_there_was_none(fleet, capsys):
    fleet.add_worker()
    fleet.add_gateway()
    fleet.wait_ready(1)

    def cancel():
        update(None, UpdateSettings(url=fleet.gateway.url, cancel=True))
        return capsys.readouterr().out

    assert "nothing was cancelled" in cancel()
    update_id = fleet.gateway.call("/start_weight_update")["update_id"]
    assert cancel() == f"cancelled update {update_id}\n"
    assert fleet.ready_key()
    assert "nothing was cancelled" in cancel()
